#!/bin/bash
# What is recorded in the kernel replays in an ordinary process.
# vm: --fs hosts/kernel/tests/probefs
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

sources=$PWD/fs
cd "$(mktemp -d)"
mkdir mnt

work() {
    cp -r "$sources/store" mnt/one &
    cp -r "$sources/wappafs" mnt/two &
    dd if=/dev/zero of=mnt/big bs=1M count=20 conv=fsync status=none
    wait
    wappa upgrade mnt --to "$1" >/dev/null
    xfs_io -d -c "pwrite 30m 1m" -c "fpunch 1m 2m" -c "truncate 5000" mnt/big >/dev/null
    mount -o remount,ro mnt && mount -o remount,rw mnt
    mv mnt/one mnt/three
    drop_caches
    diff -r "$sources/store" mnt/three
    rm -r mnt/three mnt/two
}

wappa mkfs /dev/vda
for fs in wappafs wappafs-prov; do
    step $fs
    wappa mount /dev/vda mnt --host kernel --fs $fs --record $fs.trace
    work $fs
    wappa umount mnt
    said=$(wappa replay $fs.trace) || fail "$said"
    [[ $said =~ [0-9]{3}\ calls\ went\ as\ recorded$ ]] || fail "$said"
done

step "a panic is the trace's last call"
wappa mount /dev/vdb mnt --host kernel --fs probefs --record panic.trace
refused "Input/output error" getfattr -n user.panic mnt
umount mnt
[[ $(wappa replay panic.trace --list | tail -n 1) == *Getxattr*"no return" ]] || fail "it is not there"

step "a refused mount leaves no trace"
refused commit wappa mount /dev/vda mnt --host kernel -o commit=soon --record refused.trace
[[ ! -e refused.trace ]] || fail "it has"
