#!/bin/bash
# The pause of each policy's upgrade while many tasks wait, counted in instructions.
set -euo pipefail
if [[ ! ${WAPPA_VM-} ]]; then
    for cpus in ${1:-1 4}; do wappa vm --kernel latest --icount --cpus "$cpus" --timeout 7m -- bash "$0"; done
    exit
fi
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

# `spin N` makes N CPU-bound tasks, and ends. QEMU turns to its next CPU at a `pause`.
gcc -O1 -x c -o /tmp/spin - <<<'#include <sched.h>
#include <stdlib.h>
#include <unistd.h>
int main(int argc, char **argv) {
    for (int left = atoi(argv[1]); left--;) {
        pid_t child = fork();
        if (child < 0) return 1;
        if (child == 0) for (;;) __asm__ volatile(".rept 100; nop; .endr; pause");
        if (sched_setscheduler(child, SCHED_OTHER, &(struct sched_param){ 0 })) return 1;
    }
}'

# upgrade POLICY WAITING
upgrade() {
    local report pattern='"handover_us":([0-9.]+).*"pause_us":([0-9.]+)'
    sleep 0.01
    report=$(wappa sched upgrade "$1" --json)
    [[ $report =~ $pattern ]] || fail "no times in $report"
    echo "$1, $(nproc) CPUs, $2 tasks: a pause of ${BASH_REMATCH[2]} us, and ${BASH_REMATCH[1]} us in all"
    # With several CPUs the clock also counts the others' instructions.
    (($(nproc) > 1 || ${BASH_REMATCH[2]%.*} < 10)) || fail "the pause is too long"
}

# As a real-time task, this shell does not queue behind the spinners.
chrt --fifo --pid 1 $$
wappa sched start wfq --timeout-ms 30000
upgrade wfq 0
/tmp/spin 16
upgrade wfq 16
/tmp/spin 984
upgrade wfq 1000
for policy in shinjuku locality arbiter; do
    wappa sched stop
    wappa sched start $policy --timeout-ms 30000
    upgrade $policy 1000
done
wappa sched stop
