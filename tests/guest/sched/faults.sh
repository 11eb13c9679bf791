#!/bin/bash
# Whatever a policy does wrong, the default scheduler takes over and the status says why.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

cd /tmp

start() { wappa sched start faulty --timeout-ms "${timeout_ms:-30000}" "$@"; }
has_fallen_back() { [[ $(sched_status state) == failed ]]; }

# falls_back REASON COMMAND...
falls_back() {
    local reason=$1
    shift
    step "$*"
    start
    # It may or may not be told, but it must end.
    "$@" || true
    eventually has_fallen_back
    refused "$reason" wappa sched stop
    logged "$reason" || fail "the kernel's log does not say '$reason'"
    same "sched_ext" "$(</sys/kernel/sched_ext/state) $(sched_status tasks)" "disabled 0"
}

# This keeps the other CPUs calling the policy, and so waiting for its locks.
perf bench sched pipe -l 1000000000 -T >/dev/null &
load=$!

falls_back "panic: a planted panic in two lines" client Panic
falls_back "deadlock" client Relock
line=$(grep -n 'the planted loop' "$OLDPWD/sched/host/tests/faulty/src/lib.rs" | cut -d : -f 1)
falls_back "endless loop: a call has used up its steps (src/lib.rs:$line)" client Loop

# The other faults leave a call by the same path, and the load makes each take twice as long.
[[ $SUITE_NAME == soak ]] || kill $load
falls_back "panic: a planted panic in a hint" client PanicInHint
falls_back "memory allocation of 100000 bytes failed" client Hoard
falls_back "there is no CPU 9999" client NoSuchCpu
for order in Search Copy Branch; do
    falls_back "endless loop: a call has used up its steps (src/lib.rs:" client $order
done
falls_back "endless recursion: a call has used up its stack (src/lib.rs:" client Recurse
falls_back "panic: on and on and" client PanicSlowly
[[ $SUITE_NAME != soak ]] || kill $load
wait

falls_back "deadlock" client CrossLocks
falls_back "deadlock" client Forget
timeout_ms=3000 falls_back "failed to run for" client Lose
[[ $(sched_status reason) == client* ]] || fail "another task is blamed: $(sched_status reason)"

step "an endless loop in a new version, and in a recording"
start --record looped
refused "endless loop" wappa sched upgrade faulty -o takeover=5
same "an echo" "$(client send:3 receive)" 3
client Loop || true
eventually has_fallen_back
[[ $(wappa replay looped --list) == *Runnable*"no answer"* ]] || fail "the last call is not recorded"

step "stale tokens and wrong CPUs come back to the policy"
start
client Careless
spinners=()
for _ in 1 2 3; do
    taskset 1 client spin &
    spinners+=($!)
done
has_heard_of_each() {
    local pid
    for pid in "${spinners[@]}"; do taskset -p 2 "$pid" && taskset -p 1 "$pid"; done >/dev/null
    ! client Count receive receive receive | grep -qx 0
}
eventually has_heard_of_each
kill "${spinners[@]}"
wait
wappa sched stop
