#!/bin/bash
# A busy run on two CPUs replays with no difference, faster than it ran, and also under a program
# that is built from the policy's crate.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

now_ms() { date +%s%3N; }

record_and_replay() {
    wappa sched start wfq --timeout-ms 30000 --record /tmp/trace
    local start_ms ran_ms replayed_ms
    start_ms=$(now_ms)
    perf bench sched pipe --loop 5000 >/dev/null &
    perf bench sched messaging --group 2 --nr_loops 20 >/dev/null
    wait $!
    ran_ms=$(($(now_ms) - start_ms))
    wappa sched stop

    start_ms=$(now_ms)
    wappa replay /tmp/trace
    replayed_ms=$(($(now_ms) - start_ms))
    echo "it ran for $ran_ms ms, and replays in $replayed_ms ms in the same guest"
    cp /tmp/trace trace
    ((replayed_ms < ran_ms)) || fail "the replay is too slow"
}

sources=$PWD
cd "$SCRATCH"
wappa vm --kernel latest --timeout 10m -- bash -c "set -euo pipefail; $(declare -f); record_and_replay"

start_ms=$(now_ms)
verdict=$(wappa replay trace)
echo "it replays in $(($(now_ms) - start_ms)) ms on this machine"
same "the verdict of the crate" "$(wappa replay trace --sched "$sources/sched/wfq")" "$verdict"
refused 'is of "wfq"' wappa replay trace --sched "$sources/sched/locality"
