#!/bin/bash
# upgrades.sh COUNT: upgrades under load in the kernel, after which no memory is left behind.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=tests/suites/guest/lib.sh
source tests/suites/guest/lib.sh
install_program suites/bin/fsx

# Counts the host's objects by who allocated them, and its threads. Rust's heap is measured apart, and
# the registry keeps one object for each name that it has seen.
holdings() {
    drop_caches
    held_by_modules | awk '{ sub(/\+.*/, "", $2); sum[$2] += $1 } END { for (it in sum) print it, sum[it] }' |
        grep -Ev '^([0-9]|wappa_alloc|wappa_alloc_retry|from_slab|wappa_register)' | sort
    grep -l ^wappa /proc/[0-9]*/comm 2>/dev/null | wc -l
}

new_volume
wappa upgrade /mnt --to wappafs
before=$(holdings)
bash tests/suites/upgrade-load.sh /mnt "$1" tally-v1 tally-v2
same "what the host holds" "$(holdings)" "$before"
heap_bytes=$(kernel_status /mnt counter.host_heap_bytes)
echo "the heap has $heap_bytes bytes"
((heap_bytes < 4 << 20)) || fail "that has grown"
same "modules" "$(lsmod | grep -Eo '^(tally|wappafs)')" wappafs
end_empty_volume
! logged "leaked" || fail "$(dmesg | grep leaked)"
