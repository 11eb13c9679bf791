#!/bin/bash
# `wappa bench` runs on both hosts, and erases no device without consent.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
enter_scratch

step "bad arguments"
refused 'no workload or subject "creat"' wappa bench --only creat
refused 'add --host fuse' wappa bench --only bindfs
refused 'this run boots none' wappa bench --host fuse --kernel latest
refused 'apart' wappa bench --only ext4,zipfs
refused 'add --host fuse' wappa bench --only bucket-list
refused '--server is for' wappa bench --server /bin/true
refused 'too small' wappa bench --scale full
refused 'exists already' wappa bench --report mnt
refused 'cannot write' wappa bench --report none/page.html
refused 'not a block device' wappa bench --report --device /dev/null

step "the kernel host, in a guest that the command boots"
# The soak has the workloads that are left out here.
workloads=(create append-fsync direct-read upgrade-create)
wappa bench --clock wall --rounds 1 --only "$(IFS=, && echo "wappafs,${workloads[*]}")" --out saved | tee table
for workload in "${workloads[@]}"; do
    grep -Eq "^\| $workload +\| wappafs \| +[1-9]" table || fail "there is no rate for $workload"
done
cmp table saved/table.md
grep -q polyline saved/upgrades.svg
flushes=$(awk -F '|' '$2 ~ /append-fsync/ { print $7 }' table)
((flushes >= 500)) || fail "500 fsyncs made only $flushes flushes"

on_a_device() {
    local bench=(wappa bench --host fuse --rounds 1 --only 'append-fsync,ext4,wappafs' --json)
    refused 'not a block device' "${bench[@]}" --device /dev/null
    refused 'a larger device' "${bench[@]}" --device /dev/vda --scale full
    refused 'left as it was' "${bench[@]}" --device /dev/vda <<<yes
    refused 'left as it was' "${bench[@]}" --device /dev/vda </dev/null
    mount -t wappafs /dev/vda mnt
    refused 'already mounted' "${bench[@]}" --device /dev/vda <<<erase
    umount mnt
    "${bench[@]}" --device /dev/vda <<<erase >report.json
    refused 'left as it was' wappa bench --report --device /dev/vda <<<yes
    same "what is left behind" "$(find /tmp -maxdepth 1 -name 'wappa-bench.*')" ""
}

step "FUSE, on a device"
wappa mkfs image --size 512M
wappa vm --disk image -- bash -c "set -euo pipefail; $(declare -f); on_a_device"
same "rows with traffic" "$(grep -o '"flushes":[1-9]' report.json | wc -l)" 2
