#!/bin/bash
# The wappa command on the kernel host, and the two hosts keeping off each other's images.
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

cd "$(mktemp -d)"
image=$'a, b\\ü\n.img' dir='on, here\ ü'
mkdir "$dir" other
wappa mkfs "$image" --size 64M --label $'a\nb'

step "an image file"
wappa mount "$image" "$dir" --host kernel -o noatime,nodev,commit=1
[[ $(findmnt -no OPTIONS "$dir") == *nodev*noatime* ]] || fail "the options are lost"
cp /etc/passwd "$dir/file"
status=$(wappa status "$dir" --json)
for part in '"host":"kernel"' '"fs":"wappafs"' '"server_pid":null' '"upgrades":0' 'a, b\\ü\n.img'; do
    [[ $status == *"$part"* ]] || fail "no $part in $status"
done
uuid=$(wappa probe "$image" | sed -n 's/^ID_FS_UUID=//p')
size=$(df -B 1 --output=size "$dir" | tail -n 1 | xargs)
for part in '"label":"a\nb"' "\"uuid\":\"$uuid\"" "\"size_bytes\":$size,"; do
    [[ $status == *"$part"* ]] || fail "no $part in $status"
done
(cd "$dir" && until [[ -e stop ]]; do mkdir busy && rmdir busy; done) &
shows_mkdir() { [[ $(wappa top "$dir" --count 1) == *"  kernel mkdir"* ]]; }
eventually shows_mkdir
touch "$dir/stop" && wait
refused 'already mounted at' wappa mount "$image" other
refused 'already mounted at' wappa mount "$image" other --host kernel
refused 'already mounted at' wappa mkfs "$image" --force
refused 'is busy' env -C "$dir" wappa umount .
wappa umount "$dir"
flock -n "$image" true
same "loop devices" "$(losetup -a)" ""

wappa mount "$image" "$dir"
cmp /etc/passwd "$dir/file"
refused 'already mounted at' wappa mount "$image" other --host kernel
wappa umount "$dir"

before=$(cksum <"$image")
wappa mount "$image" "$dir" --host kernel -o ro
cmp /etc/passwd "$dir/file"
wappa umount "$dir"
same "a read-only image" "$(cksum <"$image")" "$before"

step "refusals"
refused 'commit' wappa mount "$image" "$dir" --host kernel -o commit=soon
refused 'cannot load the module nofs' wappa mount "$image" "$dir" --host kernel --fs nofs
refused 'no wappafs file system' wappa mount /dev/vda "$dir" --host kernel
truncate -s 32M "$image"
refused 'truncated' wappa mount "$image" "$dir" --host kernel
same "loop devices" "$(losetup -a)" ""

step "a block device"
mkfs.wappafs /dev/vda
mount -t wappafs /dev/vda "$dir"
refused 'already mounted at' wappa mount /dev/vda other
refused 'already mounted at' wappa mount /dev/vda other --host kernel
wappa umount "$dir"
wappa mount /dev/vda "$dir" --host kernel
echo lost >"$dir/file"
xfs_io -x -c shutdown "$dir"
refused 'final sync failed' wappa umount "$dir"
fsck.wappafs /dev/vda

step "a module by its path"
wappa mount none "$dir" --host kernel --fs "/usr/lib/modules/$(uname -r)/extra/memfs.ko"
[[ $(wappa status "$dir") == *memfs* ]] || fail "memfs is not what is mounted"
wappa umount "$dir"
