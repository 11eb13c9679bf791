#!/bin/bash
# Every host mounts devices and image files on a kernel that lets nobody write to a mounted device.
# kernels: latest
# soak-kernels: stable
# vm: --append bdev_allow_write_mounted=0
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

wappa mkfs /dev/vda --force >/dev/null
wappa mkfs /tmp/image --size 64M >/dev/null
for source in /dev/vda /tmp/image; do
    for host in kernel fuse direct; do
        step "$source on $host"
        wappa mount $source /mnt --host $host
        echo $host >>/mnt/hosts
        [[ $host == kernel || $(findmnt -no FSTYPE /mnt) == fuseblk.wappafs ]] || fail "sync cannot reach it"
        # shellcheck disable=SC2016
        refused "busy" sh -c ': >>"$0"' "$(findmnt -no SOURCE /mnt)"
        refused "" wappa mkfs $source --force
        [[ $host != direct ]] || same "what was written" "$(xargs </mnt/hosts)" "kernel fuse direct"
        wappa umount /mnt
    done
    wappa fsck $source
done
