#!/bin/bash
# big-directory.sh FILES HOST...: filling a directory and `rm -r` take time linear in its size.
#
# It needs --icount, so that time is a count of instructions, which no other load disturbs. Eight
# times the files may cost twice as much for each; quadratic work would cost eight times as much.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=tests/suites/guest/lib.sh
source tests/suites/guest/lib.sh
install_program debug/workload
modprobe brd rd_nr=1 rd_size=$((2 << 20))
disk=/dev/ram0

# The time for which tasks have run. The clock itself jumps whenever the guest waits for a real disk.
# Starting a program here would add to the cost, and most to that of the small directory.
busy_ns() {
    local words
    while read -ra words && [[ ${words[0]} != cpu0 ]]; do :; done </proc/schedstat
    echo "${words[7]}"
}

# cost FILES COMMAND... prints the instructions for each file, writing back included.
cost() {
    local started
    started=$(busy_ns)
    "${@:2}"
    sync --file-system /mnt
    echo $((($(busy_ns) - started) / $1))
}

for host in "${@:2}"; do
    create=() remove=()
    for files in $(($1 / 8)) "$1"; do
        new_volume
        create+=("$(cost "$files" workload big-directory /mnt/big "$files")")
        cycle_volume
        remove+=("$(cost "$files" rm -r /mnt/big)")
        end_empty_volume
        echo "$host, $files files: ${create[-1]} instructions to create one, ${remove[-1]} to remove it"
    done
    ((create[0] > 0)) || fail "nothing was counted"
    ((create[1] <= 2 * create[0])) || fail "creating is not linear"
    ((remove[1] <= 2 * remove[0])) || fail "removing is not linear"
done
