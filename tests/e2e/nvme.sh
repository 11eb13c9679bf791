#!/bin/bash
# A worker's device queue takes each of its routes to an emulated NVMe drive, and direct writes pass through.
# kernels: latest
# soak-kernels: stable
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh

disk=/dev/nvme0n1

# attach POLL_QUEUES
attach() {
    modprobe -r nvme
    modprobe nvme "poll_queues=$1"
    eventually test -e $disk -a -e /dev/ng0n1
}

# fill DEVICE: no two blocks are alike, and none is left in the page cache.
fill() {
    head -c "$(blockdev --getsize64 "$1")" /dev/urandom | dd of="$1" bs=1M iflag=fullblock oflag=direct status=none
}

# takes ROUTE DEVICE BYTES [dirty]: such reads give the right bytes, all by that route.
takes() {
    local routes
    routes=$(queue-check "$2" "$3" "${4-clean}")
    same "the routes for $3 bytes of $2" "$routes" "$1"
}

interrupts() {
    awk '/nvme0q[1-9]/ { for (i = 2; $i ~ /^[0-9]+$/; i++) sum += $i } END { print sum + 0 }' /proc/interrupts
}

# Those that the block layer has counted, which leaves out passthrough.
block_reads() {
    awk '{ print $1 }' /sys/block/nvme0n1/stat
}

# unchanged COUNTER COMMAND...: the page cache has the whole disk, so only the queue reads from it.
unchanged() {
    local counter=$1 before
    shift
    exec 9<$disk
    cat $disk >/dev/null
    before=$($counter)
    "$@"
    same "$counter after $*" "$($counter)" "$before"
    exec 9<&-
}

# format NUMBER: sends Format NVM. QEMU's format 1 has 512 bytes and metadata, and 4 has 4096 bytes.
format() {
    perl -e 'open my $disk, "+<", $ARGV[0] or die $!;
        my $command = pack "C x3 L x32 L x28", 0x80, 1, $ARGV[1];
        ioctl($disk, 0xc0484e41, $command) == 0 or die "cannot format: $!"' $disk "$1"
}

# partition FIRST_BLOCK BLOCKS
partition() {
    perl -e 'print pack "x446 x4 C x3 V V x48 v", 0x83, @ARGV, 0xaa55' "$1" "$2" | dd of=$disk conv=fsync status=none
    blockdev --rereadpt $disk
    eventually test -e ${disk}p1
}

# reads ROUTE: how many the mount's workers have made so.
reads() {
    wappa status mnt | awk -v key="counter.direct_reads_$1" '$1 == key { print $2 }'
}

# on_a_mount DEVICE
on_a_mount() {
    cd /tmp
    mkdir mnt
    wappa mkfs "$1" --force >/dev/null
    wappa mount "$1" mnt --host direct -o commit=3600
    for state in unsynced synced; do
        head -c 1M /dev/urandom >data
        wappa run -- dd if=data of=mnt/file bs=64K conv=notrunc status=none
        [[ $state == unsynced ]] || sync mnt/file
        # dd would give the file up to the kernel, by making it its standard input.
        # shellcheck disable=SC2016
        wappa run -- perl -MFcntl -e 'sysopen my $file, "mnt/file", O_RDONLY | Fcntl::O_DIRECT or die $!;
            print $block while sysread $file, $block, 4096 << $turn++ % 7' >copy
        cmp data copy
    done
    (($(reads passthrough) > 0 && $(reads polled) > 0)) || fail "$(wappa status mnt)"
    wappa umount mnt
    wappa fsck "$1"
}

# Those that the block layer has counted.
block_sectors_written() {
    awk '{ print $7 }' /sys/block/nvme0n1/stat
}

# write_directly SOURCE FILE: under `wappa run`, in calls of 4 to 256 KiB.
write_directly() {
    # shellcheck disable=SC2016
    wappa run -- perl -MFcntl -e 'sysopen my $file, $ARGV[0], O_WRONLY | O_CREAT | Fcntl::O_DIRECT or die $!;
        syswrite $file, $block or die $! while sysread STDIN, $block, 4096 << $turn++ % 7' "$2" <"$1"
}

# The guest loses power at the end of this.
write_and_cut_power() {
    local before
    attach 1
    cd /tmp
    mkdir mnt
    wappa mkfs $disk --force >/dev/null
    wappa mount $disk mnt --host direct -o commit=3600
    head -c 2M /dev/urandom >old

    step "blocks in the page cache are written there"
    write_directly old mnt/cached
    cmp old mnt/cached
    write_directly "$1" mnt/cached
    cmp "$1" mnt/cached

    step "all others, new or overwritten, pass through"
    sync mnt
    echo 1 >/proc/sys/vm/drop_caches
    before=$(block_sectors_written)
    write_directly old mnt/passed
    write_directly "$1" mnt/passed
    (($(block_sectors_written) - before < 1024)) || fail "the block layer has written the data"
    before=$(awk '{ print $16 }' /sys/block/nvme0n1/stat)
    sync mnt/passed
    (($(awk '{ print $16 }' /sys/block/nvme0n1/stat) > before)) || fail "fsync has not flushed the drive"
    write_directly old mnt/unsynced
    echo "cutting the power"
    echo o >/proc/sysrq-trigger
    sleep infinity
}

in_guest() {
    step "with interrupts"
    attach 0
    unchanged block_reads takes passthrough $disk 4096
    takes direct $disk 200000
    takes direct $disk 5000 dirty

    step "polled"
    attach 1
    unchanged interrupts takes passthrough $disk 1
    unchanged block_reads takes passthrough $disk 100000
    takes polled $disk 200000
    takes polled $disk 5000 dirty
    mv /dev/ng0n1 /dev/away
    unchanged interrupts takes polled $disk 4096
    mv /dev/away /dev/ng0n1

    step "a partition, in blocks of 512 and 4096 bytes"
    partition 2049 8191
    takes passthrough ${disk}p1 3000
    format 4
    same "the block size" "$(blockdev --getss $disk)" 4096
    fill $disk
    partition 257 1024
    takes passthrough ${disk}p1 3000

    step "a direct mount"
    partition 256 4608
    on_a_mount ${disk}p1

    step "blocks with metadata"
    format 1
    [[ $(queue-check $disk 4096 clean) =~ ^(polled|direct)$ ]] || fail "metadata was ignored"
    format 0
}

programs=$(dirname "$(command -v wappa)")
head -c 20M /dev/urandom >"$SCRATCH/image"

# with_drive COMMAND...
with_drive() {
    "$LAB" vm --kernel "$KERNEL" --timeout 5m --nvme "$SCRATCH/image" --disk-cache unsafe -- bash -c \
        "set -euo pipefail; PATH=${programs@Q}:${programs@Q}/examples:\$PATH disk=$disk; $(declare -f); ${*@Q}"
}

with_drive in_guest

step "a power cut after writes that passed through"
enter_scratch
head -c 2M /dev/urandom >new
with_drive write_and_cut_power "$SCRATCH/new" | tee heard || true
grep -q "cutting the power" heard
wappa fsck --data image
wappa mount image mnt
cmp new mnt/cached
cmp new mnt/passed
wappa umount mnt
