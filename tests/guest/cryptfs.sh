#!/bin/bash
# examples/cryptfs in the kernel, and the same volume through FUSE.
# vm: --fs examples/cryptfs
# kernels: latest
# soak-kernels: stable
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
# shellcheck source=tests/suites/cryptfs.sh
source tests/suites/cryptfs.sh
server=$TARGET/debug/examples/cryptfs
cd "$(mktemp -d)"
mkdir mnt again
make_secrets
fill expected

mount_with() {
    wappa mount image mnt --host kernel --fs cryptfs "$@"
}

step "keys that are no keys"
wappa mkfs image --size 16M
refused "needs a key" mount_with
for file in missing expected ""; do
    refused "cannot read the key file" mount_with -o "keyfile=$file"
done
refused "1 to 4096 bytes" mount_with -o keyfile=plain

step "the first writable moment settles the key"
cp key removable
device=$(losetup --find --show image)
wappa mount "$device" mnt --host kernel --fs cryptfs -o ro,keyfile=removable --record trace
losetup --detach "$device"
rm removable
mount -o remount,rw mnt
if mount -o remount,keyfile=wrong mnt; then fail "the key has changed"; fi

step "an upgrade, with dirty pages and with the key's file gone"
fill mnt/first
wappa upgrade mnt --to cryptfs
refused "would drop the state of cryptfs" wappa upgrade mnt --to wappafs
fill mnt/second
drop_caches
diff -r expected mnt/first
keeps_secrets /proc/mounts /sys/fs/wappa/*/status

step "a second mount of the device needs the key too"
if mount -t cryptfs -o keyfile=wrong "$device" again; then fail "it has joined"; fi
head -c 100 key | mount -t cryptfs -o keyfile=/dev/stdin "$device" again
umount again
wappa umount mnt
refused "not the volume's key" mount_with -o keyfile=wrong

step "FUSE reads what the kernel wrote, and the other way round"
wappa mount image mnt --fs "$server" -o keyfile=key
diff -r expected mnt/second
fill mnt/third
wappa umount mnt
mount_with -o keyfile=key
diff -r expected mnt/third
wappa umount mnt

wappa fsck image
dmesg >log
keeps_secrets image trace log
cp key removable
wappa replay trace --fs "$server"
