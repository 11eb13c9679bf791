#!/bin/bash
# Calls that could stop halfway lose nothing: writes into preallocated space on a full volume, and
# truncations on a disk that cannot be read.
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

disk=/dev/mapper/disk SECTORS=65536 EIO="Input/output error"

set_target() {
    dmsetup load disk --table "0 $SECTORS $1"
    dmsetup resume --noudevsync --nolockfs disk
}
break_reads() { set_target "flakey /dev/vda 0 0 1000 1 error_reads"; }
repair_disk() { set_target "linear /dev/vda 0"; }

mount_new() {
    wappa mkfs $disk --force >/dev/null
    wappa mount $disk /mnt --host "$host"
}

remount() {
    wappa umount /mnt
    wappa fsck $disk >/dev/null
    wappa mount $disk /mnt --host "$host"
}

# scatter FILE OPTION...: writes or verifies a quarter of the file's blocks.
scatter() {
    fio --name=scatter --filename="$1" --rw=randwrite --bs=4k --size=4m --io_size=1m --end_fsync=1 \
        --verify=crc32c --verify_state_save=0 "${@:2}" >/dev/null
}

preallocated() {
    step "$host: preallocated space takes writes in any order on a full volume"
    mount_new
    fallocate -l 4m /mnt/cached
    fallocate -l 4m /mnt/direct
    refused "No space left" dd if=/dev/zero of=/mnt/filler bs=64k conv=fsync
    scatter /mnt/cached --do_verify=0
    scatter /mnt/direct --do_verify=0 --direct=1 --ioengine=libaio --iodepth=16
    chmod 600 /mnt/cached
    mv /mnt/cached /mnt/moved-away
    remount
    scatter /mnt/moved-away --verify_only
    scatter /mnt/direct --verify_only
    wappa umount /mnt
}

# Leaves /mnt/comb open, with only its start and its end in memory. The start is enough for the first
# step of a truncation, which removes the checksums of 12 MiB.
open_comb() {
    remount
    exec 3<>/mnt/comb
    # Readahead would load the others.
    xfs_io -d -c "pread -q -b 1m 0 13m" -c "pread -q -b 64k 16256k 64k" /mnt/comb
    touch /mnt/comb /mnt/other
}

word_at() { dd if=/mnt/comb bs=4k skip="$1" count=1 status=none | head -c 8; }
write_at() { printf precious | dd of=/mnt/comb bs=4k seek="$1" conv=sync,notrunc status=none; }

# A server reads its device through a cache, so only the kernel meets these failures for certain.
truncations() {
    mount_new
    fio --name=comb --filename=/mnt/comb --rw=write:4k --bs=4k --size=16m --io_size=8m \
        --fallocate=none >/dev/null

    step "$host: a truncation that fails keeps the size and the cached data"
    open_comb
    write_at 4148
    break_reads
    refused "$EIO" truncate -s 14m /mnt/comb
    repair_disk
    same "the size" "$(stat -c %s /mnt/comb)" $((4149 * 4096))
    exec 3>&-
    open_comb
    same "what was cached" "$(word_at 4148)" precious

    step "$host: one that has freed a part of the file stands"
    break_reads
    truncate -s 0 /mnt/comb
    repair_disk
    logged "cannot free the space of inode" || fail "no read failed"
    write_at 3848
    exec 3>&-
    remount
    same "what was written afterwards" "$(word_at 3848)" precious
    cmp -n $((3848 * 4096)) /mnt/comb /dev/zero
    wappa umount /mnt
}

modprobe dm-flakey
dmsetup create --noudevsync disk --table "0 $SECTORS linear /dev/vda 0"
dmsetup mknodes
for host in fuse kernel; do preallocated; done
truncations
dmsetup remove --noudevsync disk
