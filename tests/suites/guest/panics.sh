#!/bin/bash
# panics.sh COUNT: real programs go through so many recoveries on wappafs, and a few more on
# the other kinds of kernel mount.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
# shellcheck source=tests/suites/panics.sh
source tests/suites/panics.sh
mkdir /tmp/work /tmp/work/mnt
cd /tmp/work
make_inputs "$top"
share=$(($1 / 20)) programs=(copy_tree unpack_archive use_database change_data run_exerciser)

# What the kernel cannot reclaim, in KiB.
memory_in_use() {
    drop_caches
    awk '/^(SUnreclaim|VmallocUsed|Percpu):/ { sum += $2 } END { print sum }' /proc/meminfo
}

# on_volume SHARES POINTS FORMAT MOUNT_ARG...
on_volume() {
    step "format ${*:3}, one point in $2"
    wappa mkfs /dev/vda --force --format "$3" >/dev/null
    wappa mount /dev/vda mnt --host kernel "${@:4}"
    survive $(($1 * share)) "$2" "${programs[@]}" change_once change_names keep_files_open
    check_volume
}

# Frequent panics strike early in a call. Rare ones reach its last points, and leave more to redo.
on_volume 1 40 2 -o commit=1
before=$(memory_in_use)
on_volume 10 40 2
on_volume 4 15 2 -o data=cow
on_volume 3 40 1
on_volume 2 100 1 -o data=cow
after=$(memory_in_use)
echo "unreclaimable memory: $before KiB, then $after KiB"
((after < before + 2048)) || fail "memory has leaked"
on_volume 1 200 2 --fs wappafs-prov

step "dirfs"
mkfs.ext4 -q -F /dev/vda
mkdir back
mount /dev/vda back
mount -t dirfs back mnt
survive "$share" 200 "${programs[@]}" change_names keep_files_open
umount mnt back

step "zipfs"
wappa mount tree.zip mnt --host kernel --fs zipfs
survive "$share" 20 compare_tree
umount mnt
