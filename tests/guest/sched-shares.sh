#!/bin/bash
# The weights and limits of cgroups hold under a policy, and --partial shares a CPU evenly.
# The clock counts instructions, so no load on this machine changes the results.
# kernels: latest
# soak-kernels: latest
# vm: --icount --cpus 4
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

seconds=3 policies=(shinjuku)
[[ $SUITE_NAME != soak ]] || seconds=10 policies=(wfq shinjuku)

cd /sys/fs/cgroup
echo +cpu >cgroup.subtree_control

# QEMU runs one CPU at a time, and turns to the next at `pause`. Without one, turns last 100 ms.
gcc -O1 -x c -o /tmp/spin - <<<'int main(void) {
    for (;;) {
        for (int n = 0; n < 500; n++) __asm__ volatile(".rept 400; nop; .endr");
        __asm__ volatile("pause");
    }
}'

spinners=()
# spin GROUP COUNT [WRAPPER...]
spin() {
    local n
    for ((n = 0; n < $2; n++)); do
        (echo "$BASHPID" >"$1/cgroup.procs" && exec "${@:3}" /tmp/spin) &
        spinners+=($!)
    done
}

end_spinners() {
    kill "${spinners[@]}"
    wait
    spinners=()
}

# Prints the clock, and each group's CPU time, in microseconds.
usage() {
    local group time times=("${EPOCHREALTIME/./}")
    for group; do read -r _ time <"$group/cpu.stat" && times+=("$time"); done
    echo "${times[@]}"
}

# expect shares|cpus GROUP=NUMBER...: each group's part of their total time, or of the time that has
# passed, must be within 5% of what the numbers say.
expect() {
    local kind=$1 before
    shift
    sleep 0.3
    before=$(usage "${@%=*}")
    sleep $seconds
    awk -v kind="$kind" -v wanted="${*#*=}" -v before="$before" -v after="$(usage "${@%=*}")" 'BEGIN {
        count = split(wanted, due); split(before, start); split(after, end)
        for (n = 1; n <= count; n++) { total += got[n] = end[n + 1] - start[n + 1]; parts += due[n] }
        unit = kind == "shares" ? total / parts : end[1] - start[1]
        for (n = 1; n <= count; n++) {
            printf "    %.3f for %s\n", got[n] / unit, due[n]
            is_off = is_off || got[n] / unit / due[n] > 1.05 || got[n] / unit / due[n] < 0.95
        }
        exit is_off
    }' || fail "the $kind are not $*"
}

step "weights of 1 to 4, set before and after the start"
mkdir a b c d
echo 1 >a/cpu.weight
echo 2 >b/cpu.weight
echo "30000 100000" >d/cpu.max
spin a 7
wappa sched start wfq
echo 3 >c/cpu.weight
echo 4 >d/cpu.weight
echo max >d/cpu.max
spin b 2
spin c 3
spin d 5
wappa sched upgrade wfq >/dev/null
expect shares a=1 b=2 c=3 d=4
end_spinners
wappa sched stop

# shinjuku knows nothing of groups.
for policy in "${policies[@]}"; do
    step "limits under $policy"
    echo "10000 50000" >a/cpu.max
    wappa sched start "$policy" --timeout-ms 1500
    mkdir -p parent/{left,right}
    echo +cpu >parent/cgroup.subtree_control
    echo "15000 50000" >parent/cpu.max
    spin a 1
    spin parent/left 2
    spin parent/right 2
    expect cpus a=0.2 parent=0.3
    end_spinners
    rmdir parent/{left,right,}
    [[ $policy == shinjuku ]] || wappa sched stop
done

step "a wait for quota is no starvation, and ends with the limit"
echo "1000 1000000" >a/cpu.max
spin a 3
sleep 3
same "the state" "$(sched_status state)" running
echo "50000 100000" >a/cpu.max
expect cpus a=0.5
echo "1000 1000000" >a/cpu.max
sleep 0.1
wappa sched stop
echo max >a/cpu.max
end_spinners
eventually rmmod wappa_sched 2>/dev/null

step "the policy's tasks and the others share a CPU"
reservation() { cat /sys/kernel/debug/sched/ext_server/cpu0/{runtime,period}; }
before=$(reservation)
echo 100 | tee {a,b}/cpu.weight >/dev/null
wappa sched start wfq --partial
spin a 1 taskset 1
spin b 1 taskset 1 wappa sched run --
expect shares a=1 b=1
end_spinners

# In parent, both kinds of task want one CPU, where the default scheduler's come first.
step "a group with tasks on both sides has one quota"
mkdir -p parent/{left,right}
echo +cpu >parent/cgroup.subtree_control
echo "15000 50000" | tee {a,parent}/cpu.max >/dev/null
echo "10000 50000" | tee {b,c}/cpu.max >/dev/null
spin a 1 taskset 1
spin a 1 taskset 2 wappa sched run --
spin parent/left 1 taskset 4
spin parent/right 1 taskset 4 wappa sched run --
spin b 1 taskset 8
spin c 1 taskset 8 wappa sched run --
has_three_tasks() { (($(sched_status tasks) == 3)); }
eventually has_three_tasks
read -r _ right_before < <(usage parent/right)
expect cpus a=0.3 parent=0.3 b=0.2 c=0.2
read -r _ right_after < <(usage parent/right)
echo "    $((right_after - right_before)) us for the policy's task in parent"
((right_after - right_before > seconds * 10000)) || fail "the policy's task in parent has starved"
end_spinners
wappa sched stop
same "the reservation" "$(reservation)" "$before"
