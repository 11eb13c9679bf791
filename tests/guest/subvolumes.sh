#!/bin/bash
# Shared blocks and subvolumes on the kernel host.
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
# shellcheck source=tests/suites/subvolumes.sh
source tests/suites/subvolumes.sh

export OUT=/tmp/out
mkdir $OUT
wappa mkfs /dev/vda >/dev/null
wappa mount /dev/vda /mnt --host kernel
cd /mnt

is_shared() { [[ $(filefrag -v "$1") == *shared* ]]; }

step "a clone takes no space, and each kind of write leaves the other file alone"
head -c 2000000 /dev/urandom | tee /tmp/model >a
free=$(free_blocks)
cp --reflink=always a b
has_free $((free - 8)) || fail "the clone has taken space"
is_shared a || fail "its extents are not shown as shared"
writes=(-c "pwrite -q 5000 100" -c "mmap -rw 0 1m" -c "mwrite -S 1 70000 9000" -c munmap
    -c "fpunch 200000 30000" -c "truncate 1500001" -c "truncate 1600000")
cp /tmp/model /tmp/written
for file in a /tmp/written; do xfs_io "${writes[@]}" $file; done
xfs_io -d -c "pwrite -q -S 2 512k 64k" a
xfs_io -c "pwrite -q -S 2 512k 64k" /tmp/written
drop_caches
cmp a /tmp/written
cmp b /tmp/model

step "ranges and deduplication"
echo inline >small
xfs_io -c "reflink -q b 8k 1m 64k" -c "reflink -q small 0 2m 0" a
cmp -n 65536 -i 8192:1048576 b a
same "the end" "$(tail -c 7 a)" inline
cat /tmp/model >c
xfs_io -c "dedupe -q b 0 0 1m" c
is_shared c || fail "nothing was deduplicated"
cmp c /tmp/model
rm a b c small

step "a mapping and an open file write past a snapshot"
wappa subvolume create live
head -c 64K /dev/zero >live/file
sync
mkfifo /tmp/commands
xfs_io live/file </tmp/commands >/dev/null &
exec 5>/tmp/commands
printf '%s\n' "mmap -rw 0 64k" "mwrite -S 1 0 4k" "pwrite -q -S 1 8k 4k" "open -f /tmp/paused" "file 0" >&5
eventually test -e /tmp/paused
cat live/file >/tmp/before
wappa subvolume snapshot live still
printf '%s\n' "mwrite -S 2 0 4k" "pwrite -q -S 2 8k 4k" >&5
exec 5>&-
wait $!
drop_caches
cmp still/file /tmp/before
refused differ cmp live/file /tmp/before
exec 4<>live/file
wappa subvolume delete live
refused Stale sh -c 'head -c 1 /dev/zero | cat >&4'
exec 4>&-
wappa subvolume delete still

step "a snapshot does not wait for a splice that waits for it"
mkdir spliced
{ sleep 1 && timeout 60 wappa subvolume snapshot spliced after && echo "done"; } |
    perl -e 'while (syscall(275, 0, 0, 1, 0, 4096, 0) > 0) {}' >spliced/log
same "the log" "$(<spliced/log)" "done"
wappa subvolume delete after

step "a fork and its source change the nodes that they share, through panics"
wappa subvolume create large
mkdir /tmp/large
perl -e 'for (1 .. 600) { open my $file, ">", "/tmp/large/$_" or die $!; print $file $_ x ($_ % 9 ? 1 : 3000) }'
cp -r /tmp/large/. large
fallocate -l 64K large/300 && fallocate -l 64K /tmp/large/300
wappa subvolume snapshot large unchanged
wappa subvolume fork unchanged fork
cp -r /tmp/large /tmp/fork
# edit DIR TEXT
edit() {
    rm "$1"/1?5
    for file in "$1"/{?0,3?0}; do echo "$2" | dd of="$file" bs=8K seek=1 conv=notrunc status=none; done
}
echo 200 >/sys/module/wappa/parameters/panic_every
for tree in large fork; do edit $tree $tree && edit /tmp/$tree $tree; done
sync
echo 0 >/sys/module/wappa/parameters/panic_every
drop_caches
for tree in large fork; do diff -r $tree /tmp/$tree; done
same "the changes" "$(wappa subvolume diff unchanged fork | wc -l)" 29
same "a file of the snapshot" "$(<unchanged/310)" 310
for tree in large fork; do wappa subvolume delete $tree; done

step "the commands"
check_copies
check_trials

step "a refused call detaches no mount"
mount --mkdir -t tmpfs tmpfs covered
refused "name is taken" wappa subvolume create covered
umount covered
rmdir covered

step "the top of the mount is restored in place"
state plain >$OUT/first
wappa subvolume snapshot . top
rm -rf plain/c && echo other >plain/added && mkdir plain/c
wappa subvolume restore . top
diff $OUT/first <(state plain)
cd /
wappa umount /mnt
wappa fsck /dev/vda --data
