#!/bin/bash
# Disks that fail, fill up or come back damaged, on both hosts.
# kernels: latest
# soak-kernels: stable
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

disk=/dev/mapper/disk EIO="Input/output error"
LOG_SECTOR=$((1025 * 8)) LOG_SECTORS=$((256 * 8)) SECTORS=65536
WHOLE="0 $SECTORS linear /dev/vda 0"

set_table() {
    printf '%s\n' "$@" | dmsetup load disk
    dmsetup resume --noudevsync --nolockfs disk
}

# break_sectors FIRST COUNT
break_sectors() {
    set_table "0 $1 linear /dev/vda 0" "$1 $2 error" \
        "$(($1 + $2)) $((SECTORS - $1 - $2)) linear /dev/vda $(($1 + $2))"
}

mount_disk() { wappa mount $disk /mnt --host "$host"; }
free_blocks() { stat -f -c %f /mnt; }
has_free_blocks() { sync /mnt && (($(free_blocks) >= $1)); }

# The volume is as it was before the failure.
check_survivor() {
    wappa umount /mnt 2>/dev/null || true
    set_table "$WHOLE"
    wappa fsck $disk >/dev/null
    mount_disk
    same "what was synced" "$(</mnt/kept)" aaa
}

failing_writes() {
    step "$host: a failed write of data reaches fsync"
    xfs_io -f -c "pwrite -q -S 0x61 0 3" -c fsync /mnt/kept
    break_sectors $((16 * 8)) $((1008 * 8))
    refused "$EIO" xfs_io -f -c "pwrite -q 0 1m" -c fsync /mnt/doomed
    check_survivor

    step "$host: a failed direct write fails at once"
    break_sectors $((16 * 8)) $((1008 * 8))
    refused "$EIO" xfs_io -f -d -c "pwrite -q -b 1m 0 1m" /mnt/direct
    check_survivor

    step "$host: a failed commit turns the mount read-only"
    break_sectors $LOG_SECTOR $LOG_SECTORS
    mkdir /mnt/unlogged
    refused "$EIO" sync /mnt/unlogged
    refused "Read-only file system" mkdir /mnt/late
    refused "$EIO" sync /mnt
    [[ $host != kernel ]] || same "the state" "$(kernel_status /mnt state)" failed
    [[ $host != kernel ]] || grep -q '^wappa_mount_up.* 0$' <<<"$(wappa metrics /mnt)"
    same "reading" "$(</mnt/kept)" aaa
    check_survivor
    find /mnt -mindepth 1 -delete
}

full_disk() {
    local free round
    step "$host: a full disk says so, and gets all its space back"
    sync /mnt
    free=$(free_blocks)
    for round in 1 2 3; do
        xfs_io -f -c "truncate 8m" /mnt/sparse
        refused "No space left" dd if=/dev/zero of=/mnt/full bs=1M conv=fsync
        refused "No space left" dd if=/dev/zero of=/mnt/more bs=4k count=2000
        same "the signal at the page fault of round $round" \
            "$(xfs_io -c "mmap -rw 0 8m" -c "mwrite 0 8m" /mnt/sparse || kill -l $?)" BUS
        rm /mnt/*
        eventually has_free_blocks $((free - 4))
    done
}

damaged_node() {
    local root leaf
    step "$host: a damaged node gives an error, and a repair makes the volume whole"
    touch /mnt/{1..200}
    wappa umount /mnt
    block_at() { od -An -tu8 -j "$1" -N8 $disk | xargs; }
    root=$(block_at 168)
    leaf=$(block_at $((root * 4096 + 4096 - 16 * 4)))
    xfs_io -c "pwrite -q $((leaf * 4096 + 2000)) 8" -c fsync $disk
    refused "block $leaf is damaged" wappa fsck $disk
    mount_disk
    refused "Structure needs cleaning" stat /mnt/{1..200}
    [[ $host != kernel ]] || logged "block $leaf is damaged" || fail "the log does not name the block"
    wappa umount /mnt
    refused "is lost" wappa fsck $disk --repair
    wappa fsck $disk >/dev/null
}

dmsetup create --noudevsync disk --table "$WHOLE"
dmsetup mknodes
for host in kernel fuse; do
    wappa mkfs $disk --force >/dev/null
    mount_disk
    failing_writes
    full_disk
    damaged_node
done
dmsetup remove --noudevsync disk
