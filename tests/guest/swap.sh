#!/bin/bash
# Swap files, on the kernel host and through FUSE.
# kernels: latest
# soak-kernels: stable
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

disk=/dev/vda

# make_swap FILE SIZE: of written blocks, which have checksums.
make_swap() {
    head -c "$2" /dev/zero >"$1"
    chmod 600 "$1"
    mkswap --quiet --label "$host-${1##*/}" "$1"
}

# is_refused REASON FILE
is_refused() {
    refused "Invalid argument" swapon "$2"
    [[ $host != kernel ]] || logged "cannot swap to inode $(stat -c %i "$2"): $1" || fail "the log does not say that $1"
}

used_kib() { awk '$2 == "file" { print $4 }' /proc/swaps; }

# Pushes a file on tmpfs out to the swap file.
swap_out() {
    echo $BASHPID >/sys/fs/cgroup/small/cgroup.procs
    cp /tmp/data /dev/shm/data
}

head -c 6M /dev/urandom >/tmp/data
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/small
echo 4M >/sys/fs/cgroup/small/memory.high

for host in kernel fuse; do
    wappa mkfs $disk --force >/dev/null
    wappa mount $disk /mnt --host $host

    step "$host: pages go out and come back, and neither a copy nor a scrub minds"
    make_swap /mnt/swap 8M
    swapon /mnt/swap
    (swap_out)
    (($(used_kib) > 1000)) || fail "only $(used_kib) KiB were swapped"
    refused "busy" truncate -s 1M /mnt/swap
    wappa subvolume fork /mnt /mnt/copy
    cmp <(tail -c +4097 /mnt/copy/swap) <(head -c $(((8 << 20) - 4096)) /dev/zero)
    dd if=/tmp/data of=/mnt/copy/swap bs=1M seek=1 conv=notrunc,fsync status=none
    wappa scrub /mnt
    cmp /dev/shm/data /tmp/data
    swapoff /mnt/swap
    cmp /dev/shm/data /tmp/data
    cmp <(tail -c +$(((1 << 20) + 1)) /mnt/copy/swap | head -c 6M) /tmp/data
    rm /dev/shm/data

    step "$host: the header changes on the disk, as in a hibernation"
    wappa umount /mnt
    label_at=$(grep -abo -m 1 "$host-swap" $disk | head -n 1 | cut -d : -f 1)
    printf changed | dd of=$disk bs=1 seek="$label_at" conv=fsync status=none
    wappa mount $disk /mnt --host $host
    head -c 4096 /mnt/swap | grep -aq changed

    step "$host: what cannot be swapped to"
    is_refused "it shares blocks" /mnt/swap
    make_swap /mnt/copy/other 256K
    is_refused "it lies in a subvolume" /mnt/copy/other
    make_swap /mnt/sparse 256K
    fallocate --keep-size --offset 256K --length 64K /mnt/sparse
    fallocate --punch-hole --offset 64K --length 4K /mnt/sparse
    is_refused "it has holes" /mnt/sparse

    step "$host: a preallocated file, across mounts"
    fallocate --length 256K /mnt/kept
    chmod 600 /mnt/kept
    mkswap --quiet /mnt/kept
    cp /mnt/kept /mnt/clone
    is_refused "it shares blocks" /mnt/kept
    rm /mnt/clone
    swapon /mnt/kept
    swapoff /mnt/kept
    for options in data=ordered data=cow; do
        wappa umount /mnt
        wappa fsck --data $disk
        wappa mount $disk /mnt --host $host -o $options
        if [[ $options == data=cow ]]; then
            is_refused "this mount may move its blocks" /mnt/kept
        else
            swapon /mnt/kept
            swapoff /mnt/kept
        fi
    done
    wappa umount /mnt
done
