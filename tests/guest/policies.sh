#!/bin/bash
# Each policy carries the benchmarks' loads, and a recording of it on several CPUs replays.
# kernels: latest
# soak-kernels: latest
# vm: --cpus 3 --take-turns --package librocksdb-dev
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

cd "$(mktemp -d)"
cp "$TARGET/debug/wappa-sched-bench" bench

step "bad arguments"
refused "needs 3 CPUs" taskset 1 ./bench --here cores
refused "nonesuch" ./bench --here --quick shares --policies nonesuch

# The figures mean nothing on a loaded machine, so only their presence is checked.
step "the benchmarks"
# tests/soak/sched-bench.sh runs `programs` and `dispersive`, which ask nothing more of a policy.
./bench --here --quick --rounds 1 pipe barriers shares rocksdb wakeup cores costs | tee table
for row in "pipe|wfq" "barriers, geometric mean|wfq" "share at nice -5|wfq" \
    "gets beside batch, p99|shinjuku" "cost of a switch|wfq" \
    "wake 40, p99|"{wfq,shinjuku,locality,"locality with hints",arbiter} \
    "phase 1, server A holds|arbiter" "phase 2, server B holds|arbiter"; do
    grep -Eq "^\| ${row%|*} +\| ${row#*|} +\| +[0-9.]*[1-9]" table || fail "there is no figure for $row"
done

# The Rust tests replay the other two policies from the simulator.
policies=(wfq arbiter)
[[ $SUITE_NAME != soak ]] || policies+=(shinjuku locality)
for policy in "${policies[@]}"; do
    step "a recording of $policy"
    wappa sched start "$policy" --timeout-ms 30000 --record "$policy.trace"
    perf bench sched messaging --group 1 --nr_loops 1 >/dev/null
    wappa sched upgrade "$policy"
    perf bench sched pipe --loop 100 >/dev/null
    wappa sched stop
    said=$(wappa replay "$policy.trace") || fail "the replay differs"
    [[ $said =~ [0-9]{3}\ calls\ went\ as\ recorded$ ]] || fail "$said"
done
[[ $(wappa replay wfq.trace --list) == *"CPU 2 at"*'upgrade to "wfq"'* ]] || fail "the list is short"
refused "leave them out" wappa replay wfq.trace --fs memfs
