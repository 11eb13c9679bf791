#!/bin/bash
# Images of any length on the kernel host, and file systems that cannot write.
# vm: --fs hosts/kernel/tests/wholefs --fs hosts/kernel/tests/probefs
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

cd "$(mktemp -d)"
mkdir one two
EROFS="Read-only file system"

step "every byte can be read"
for bytes in 1 700 4097 10240 300001; do
    head -c $bytes /dev/urandom >image
    for options in ro ro,mapped=512 ro,mapped=4096; do
        wappa mount image one --host kernel --fs wholefs -o $options
        dd if=one/whole iflag=direct bs=64k status=none | cmp - image
        cmp one/whole image
        wappa umount one
    done
done

step "and written"
head -c 5000 /dev/zero >image
wappa mount image one --host kernel --fs probefs
getfattr -n user.fill-end one >/dev/null
step "a file system that has changing calls but none for data refuses writes"
refused "$EROFS" dd if=/dev/zero of=one/inline count=1 conv=notrunc
refused "$EROFS" dd if=/dev/zero of=one/inline bs=4k count=1 conv=notrunc oflag=direct
refused "$EROFS" xfs_io -c "mmap -rw 0 4096" one/inline
wappa umount one
same "the image" "$(wc -c <image) $(tr -cd x <image | wc -c)" "5000 904"

step "one that has none is mounted read-only, and as often as is wanted"
wappa mount image one --host kernel --fs wholefs
wappa mount image two --host kernel --fs wholefs
same "read-only loop devices" "$(losetup -nO RO | xargs)" "1 1"
refused "$EROFS" sh -c 'echo hi >>one/whole'
cmp two/whole image
refused "already mounted" wappa mount image /mnt --host kernel --fs probefs
wappa umount one
wappa umount two

step "also on a block device"
mount -t wholefs /dev/vda one
mount -t wholefs /dev/vda two
refused "$EROFS" sh -c 'echo hi >>two/whole'
refused "" mount -o remount,rw one
logged "cannot write" || fail "the refusal is not in the log"
refused "$EROFS" sh -c 'echo hi >>one/whole'
umount one two
