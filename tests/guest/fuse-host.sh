#!/bin/bash
# What the FUSE host needs a machine of its own for: ordinary users, no /dev/fuse, block devices.
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

user() { setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; }

step "an ordinary user"
modprobe fuse
cd "$(mktemp -d)"
chown 65534 .
image=$'a, b\\ü\n.img' dir='on, here\ ü'
user mkdir "$dir"
user wappa mkfs "$image" --size 64M

mv /dev/fuse /dev/fuse.away
refused 'modprobe fuse' wappa mount "$image" "$dir"
mv /dev/fuse.away /dev/fuse
chmod 600 /dev/fuse
refused 'may not open /dev/fuse' user wappa mount "$image" "$dir"
chmod 666 /dev/fuse
refused 'only root' user wappa mount "$image" "$dir" --host kernel
refused 'user_allow_other' user wappa mount "$image" "$dir" -o allow_other
refused 'fuse3' user env PATH=/nowhere "$(command -v wappa)" mount "$image" "$dir"

user wappa mount "$image" "$dir" -o noatime,commit=3600
user cp /etc/passwd "$dir/file"
[[ $(user stat -c %u "$dir" "$dir/file") == $'65534\n65534' ]]
[[ $(user wappa status "$dir" --json) == *'a, b\\ü\n.img'* ]]
refused 'already mounted at' user wappa mkfs "$image" --force
refused 'is busy' user env -C "$dir" wappa umount .
user wappa umount "$dir"
flock -n "$image" true

# A killed server is replaced.
user wappa mount "$image" "$dir"
user mkdir "$dir/recent"
kill -KILL "$(wappa status "$dir" | awk '$1 == "server_pid" { print $2 }')"
user rmdir "$dir/recent"
same "recoveries" "$(wappa status "$dir" | awk '$1 == "recoveries" { print $2 }')" 1
user wappa umount "$dir"

# With no standby, the user can clear its mount. Syncing the top directory commits.
user wappa mount "$image" "$dir" -o commit=3600,standby=off
user cmp /etc/passwd "$dir/file"
user mkdir "$dir/synced"
user sync "$dir"
kill -KILL "$(wappa status "$dir" | awk '$1 == "server_pid" { print $2 }')"
flock "$image" true
user wappa umount "$dir"
user wappa fsck "$image"

# Root can unmount it too.
user wappa mount "$image" "$dir"
user test -d "$dir/synced"
wappa umount "$dir"
flock -n "$image" true

step "a block device"
mkdir mnt

mkfs.xfs -q -f /dev/vda
refused 'XFS' wappa mkfs /dev/vda
mount /dev/vda mnt
refused 'already mounted at' wappa mkfs /dev/vda --force
umount mnt
refused 'has only 1 GiB' wappa mkfs /dev/vda --force --size 2G
refused 'no device' wappa mkfs /dev/vdz
mkfs.btrfs -q -f /dev/vda >/dev/null
wappa mkfs /dev/vda --force
[[ $(wipefs /dev/vda) != *btrfs* ]] || fail "the old signature is left"

# Udev's shared lock is waited for, and a mount does not keep udev out.
exec 3</dev/vda
flock --shared 3
sleep 5 &
exec 3<&-
wappa mount /dev/vda mnt
flock --shared --nonblock /dev/vda true
refused 'already mounted at' wappa fsck /dev/vda
refused mounted mkfs.xfs -q -f /dev/vda
head -c 1M /dev/urandom >data
cp data mnt/data
dd if=data of=mnt/direct bs=64K oflag=direct status=none
cmp data mnt/direct

# bmap says where on the device the data is.
sync -f mnt
block=$(filefrag -B -e -b4096 mnt/data | awk -F '[ .:]+' '$2 == "0" { print $5; exit }')
cmp -n 4096 data /dev/vda 0 $((block * 4096))

xfs_io -x -c shutdown mnt
refused "Input/output error" touch mnt/late
[[ $(wappa status mnt --json) == *'"state":"shutdown"'* ]]
refused 'final sync failed' wappa umount mnt
wappa fsck /dev/vda
wappa mount /dev/vda mnt -o ro
cmp data mnt/data
wappa umount mnt

blockdev --setro /dev/vda
[[ $(wappa mount /dev/vda mnt 2>&1) == *write-protected* ]] || fail "there was no warning"
refused "Read-only file system" touch mnt/late
wappa umount mnt
