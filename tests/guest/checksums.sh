#!/bin/bash
# Checksums of file data on the kernel host: damage gives EIO, and nothing else does.
# kernels: latest
# soak-kernels: stable
# races: yes
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

cc -O1 -Wall -Werror -pthread -o /tmp/changing-buffers tests/guest/changing-buffers.c
head -c 3000000 /dev/urandom >/tmp/data
disk=/dev/vda

# damage FILE BLOCK: changes bytes of the block on the disk.
damage() {
    local first count start
    while read -r first count start; do
        if (($2 >= first && $2 < first + count)); then
            printf 'damage' | dd of=$disk bs=1 seek=$(((start + $2 - first) * 4096 + 50)) conv=notrunc,fsync status=none
        fi
    done < <(filefrag -e -b4096 "$1" | tr -d '.:' | awk '$1 ~ /^[0-9]+$/ { print $2, $6, $4 }')
    drop_caches
}

# block FILE NUMBER [DD_OPERAND]
block() { dd if="$1" bs=4096 skip="$2" count=1 status=none "${@:3}"; }
is_readable() { cmp <(block "$@") <(block /tmp/data "$2"); }

step "damage fails the reads of its block, and no others"
wappa mkfs $disk --force >/dev/null
wappa mount $disk /mnt --host kernel
mkdir /mnt/dir
cp /tmp/data /mnt/dir/a
cp /tmp/data /mnt/b
sync
same "a sound volume" "$(wappa scrub /mnt)" "/mnt: no damage in 5.7 MiB of data"
damage /mnt/dir/a 300
damage /mnt/b 5
refused "Input/output error" cmp /mnt/dir/a /tmp/data
logged "\"/dir/a\" (inode $(stat -c %i /mnt/dir/a)) is damaged at byte 1228800" || fail "the log does not name the file"
for how in iflag=fullblock iflag=direct; do
    refused "Input/output error" block /mnt/dir/a 300 $how
    is_readable /mnt/dir/a 299 $how
    is_readable /mnt/dir/a 301 $how
done
cp /tmp/data /mnt/rescued
dd if=/mnt/dir/a of=/mnt/rescued bs=4096 conv=noerror,sync status=none 2>/dev/null || true
same "blocks that were not rescued" "$({ cmp -l /mnt/rescued /tmp/data 2>/dev/null || true; } | awk '{ print int(($1 - 1) / 4096) }' | uniq)" 300
refused "/mnt/dir/a: damaged in bytes 1228800 to 1232895" wappa scrub /mnt
refused "only root" setpriv --reuid=65534 --regid=65534 --clear-groups wappa scrub /mnt

step "a write of part of a damaged block does not hide the damage, and one of all of it mends it"
refused "Input/output error" dd if=/tmp/data of=/mnt/dir/a bs=1 seek=1229000 count=1 conv=notrunc
block /tmp/data 300 of=/mnt/dir/a seek=300 conv=notrunc
rm /mnt/b /mnt/rescued
drop_caches
cmp /mnt/dir/a /tmp/data
wappa scrub /mnt

step "a small file has no block, and grows out of that"
reservations() { cut -d " " -f 1 "/sys/fs/wappa/$(mountpoint -d /mnt)/calls/reserve"; }
before=$(reservations)
head -c 500 /tmp/data >/mnt/small
same "reservations" "$(reservations)" "$before"
cmp /mnt/small <(head -c 500 /tmp/data)
drop_caches
same "sectors" "$(stat -c %b /mnt/small)" 1
cmp <(block /mnt/small 0 iflag=direct) <(head -c 500 /tmp/data)
for end in 900 1000 9000; do
    size=$(stat -c %s /mnt/small)
    head -c $end /tmp/data | tail -c +$((size + 1)) >>/mnt/small
    drop_caches
    cmp /mnt/small <(head -c $end /tmp/data)
done

step "an append takes one flush"
before=$(kernel_status /mnt counter.flushes)
dd if=/tmp/data of=/mnt/small bs=1500 count=20 oflag=append,dsync conv=notrunc status=none
same "flushes" $(($(kernel_status /mnt counter.flushes) - before)) 20
wappa umount /mnt

for options in data=ordered data=cow; do
    step "$options: buffers that change cause no false alarm"
    wappa mount $disk /mnt --host kernel -o $options
    /tmp/changing-buffers "/mnt/$options" 100
    sync
    wappa scrub /mnt
    same "mismatches" "$(kernel_status /mnt counter.checksum_errors)" 0
    wappa umount /mnt
done

step "a volume of the first format gains checksums while it is in use"
wappa mkfs $disk --force --format 1 >/dev/null
wappa mount $disk /mnt --host kernel
cp /tmp/data /mnt/a
sync
[[ $(wappa scrub /mnt) == *"has no checksums"* ]] || fail "the first format has checksums"
while [[ ! -e /tmp/converted ]]; do
    dd if=/tmp/data of=/mnt/a bs=64k count=20 conv=notrunc oflag=direct status=none
    dd if=/tmp/data of=/mnt/a bs=5000 count=20 conv=notrunc,fsync status=none
done &
wappa tune /mnt --upgrade-format
touch /tmp/converted
wait $!
same "a converted volume" "$(wappa scrub /mnt)" "/mnt: no damage in 2.9 MiB of data"
damage /mnt/a 700
refused "Input/output error" block /mnt/a 700
wappa umount /mnt
refused 'is damaged in bytes 2867200 to' wappa fsck $disk --data

step "random damage, read in every way"
install "$TARGET/debug/damaged-data" /tmp
/tmp/damaged-data run kernel $disk /mnt 10
