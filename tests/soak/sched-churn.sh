#!/bin/bash
# CPUs, cgroups, limits and versions of wfq all change at once, under load.
set -euo pipefail
if [[ ! ${WAPPA_VM-} ]]; then
    exec wappa vm --kernel latest --cpus 4 --take-turns --append slab_debug=FZP --timeout 14m -- bash "$0" "$@"
fi
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

rounds=${1:-30}
cd /sys/fs/cgroup
echo +cpu >cgroup.subtree_control
# With one limit for good, the kernel does not patch its code whenever another comes or goes.
mkdir limited
echo 1000 >limited/cpu.max

# Each runs in a group that changes under it, and is removed once it has ended.
churn_groups() {
    local n
    for ((n = 0; n < rounds; n++)); do
        mkdir -p "$1/inner"
        echo +cpu >"$1/cgroup.subtree_control"
        echo "5000 10000" >"$1/inner/cpu.max"
        (echo "$BASHPID" >"$1/inner/cgroup.procs" && exec perf bench sched pipe -l 500 >/dev/null) &
        echo $((RANDOM % 10000 + 1)) >"$1/cpu.weight"
        sleep 0.2
        echo "$((RANDOM + 5000)) 20000" >"$1/cpu.max"
        echo -cpu >"$1/cgroup.subtree_control"
        wait $!
        eventually rmdir "$1"/{inner,}
    done
}

churn_cpus() {
    local n
    for ((n = 0; n < rounds; n++)); do
        chcpu --disable $((n % 3 + 1)) && sleep 0.3 && chcpu --enable $((n % 3 + 1))
        wappa sched upgrade wfq
    done >/dev/null
}

wappa sched start wfq --timeout-ms 30000
churners=()
for work in "churn_groups a" "churn_groups b" churn_cpus; do
    $work &
    churners+=($!)
done
for pid in "${churners[@]}"; do wait "$pid"; done
wappa sched status
same "the state" "$(sched_status state) $(sched_status upgrades)" "running $rounds"
wappa sched stop
eventually rmmod wappa_sched
