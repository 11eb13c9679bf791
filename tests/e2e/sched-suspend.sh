#!/bin/bash
# A policy keeps its state and its clients through a suspend. The guest's virtio ports and shared
# directories do not survive one, so it reports on a disk and powers itself off.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

# This kind of suspend freezes all tasks and takes the other CPUs offline, and then resumes.
suspend_under_policy() {
    echo processors >/sys/power/pm_test
    echo 0 >/sys/module/suspend/parameters/pm_test_delay
    wappa sched start faulty --timeout-ms 30000
    client send:1 "shell:echo mem >/sys/power/state" timer:2 receive receive
    taskset --cpu-list 1-3 perf bench sched pipe -l 20 >/dev/null
    cat /sys/kernel/sched_ext/hotplug_seq
    sched_status state
    sched_status restarts
    dmesg | grep -E 'WARNING|BUG'
}

in_guest() {
    install "$1" /usr/local/bin/client
    cd /tmp
    local before
    before=$(</sys/kernel/sched_ext/hotplug_seq)
    { echo "$before" && suspend_under_policy; } >report 2>&1
    dd if=report of=/dev/vda conv=fsync
    busybox poweroff -n -f
}

truncate --size 1M "$SCRATCH/report"
client=$(realpath "${CARGO_TARGET_DIR:-target}")/debug/examples/faulty-client
wappa vm --kernel latest --sched sched/host/tests/faulty --take-turns --cpus 4 --timeout 4m \
    --disk "$SCRATCH/report" -- bash -c "$(declare -f); in_guest \"\$0\"" "$client" || true
read -r before rest < <(tr -d '\0' <"$SCRATCH/report" | xargs)
same "the notices, the CPUs' changes, the state and the restarts" "$rest" "1 2 $((before + 6)) running 0"
