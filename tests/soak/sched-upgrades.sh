#!/bin/bash
# 500 upgrades of wfq under stress-ng on four CPUs. Other numbers and policies can be given.
# timeout: 7200
set -euo pipefail
if [[ ! ${WAPPA_VM-} ]]; then
    exec wappa vm --kernel latest --cpus 4 --package stress-ng --timeout 110m -- bash "$0" "$@"
fi
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

upgrades=${1:-500} policy=${2:-wfq}
cd /tmp
cp /usr/lib/modules/*/extra/"$policy".ko other.ko

# A task that is lost, or kept waiting for 30 s, ends the policy, and the next upgrade fails.
wappa sched start "$policy" --timeout-ms 30000
stress-ng --cpu 2 --switch 1 --fork 1 --yield 1 --affinity 1 --nice 1 --schedpolicy 1 --futex 1 \
    --verify --metrics-brief --timeout 0 &
load=$!
renice --priority -15 $$ >/dev/null
module=$policy
for ((n = 1; n <= upgrades; n++)); do
    # Loading a module takes seconds here, so most upgrades make a new instance from the same one.
    if ((n % 10)); then
        wappa sched upgrade "$module" >/dev/null
    else
        step "$(wappa sched upgrade other.ko) ($n)"
        module=$(sched_status module)
    fi
done
# Every worker must still be scheduled in order to end.
kill -INT $load
wait $load
wappa sched status
same "the upgrades" "$(sched_status upgrades)" "$upgrades"
same "the shim's attachments" "$(</sys/kernel/sched_ext/enable_seq)" 1
wappa sched stop
