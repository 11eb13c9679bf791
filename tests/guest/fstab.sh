#!/bin/bash
# Ordinary lines of fstab, shared read-only images and a recording volume, on the kernel host.
# kernels: latest
# soak-kernels: stable
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

cd "$(mktemp -d)"
mkdir a b
status() { wappa status "$1" | sed -n "s/^$2  *//p"; }
flock /dev/vda mkfs.wappafs /dev/vda
echo "/dev/vda $PWD/a wappafs nosymfollow,silent,iversion,nomand,user_xattr,acl,errors=remount-ro" >/etc/fstab

try_line() {
    mount a
    same "the host" "$(status a host)" kernel
    touch a/file
    ln -sf file a/link
    refused "symbolic links" cat a/link
    mount -o remount,ro a
    refused "Read-only" touch a/file
    umount a
    refused "errors=panic" mount -o errors=panic a
}

step "options, with no helper"
try_line

step "a recording volume, with no helper"
wappa mount /dev/vda a --host kernel
wappa upgrade a --to wappafs-prov
wappa umount a
if mount a; then fail "it was mounted without its layer"; fi
logged "the volume records provenance" || fail "the kernel has not said why"
mount -o ro a
if mount -o remount,rw a; then fail "it became writable without its layer"; fi
umount a

step "both, with the helper"
for name in wappafs wappafs-prov; do ln -sf "$(command -v wappa)" "/sbin/mount.$name"; done
try_line
mount a
same "what runs" "$(status a fs)" wappafs-prov
fsfreeze --freeze a
refused "thaw it first" wappa upgrade a --to wappafs
fsfreeze --unfreeze a
umount a
wappa mount /dev/vda a --host kernel
same "what runs" "$(status a fs)" wappafs-prov
wappa upgrade a --to wappafs
umount a
mount -i a
same "what runs once it is switched off" "$(status a fs)" wappafs
umount a

step "readers share an image file"
wappa mkfs img --size 64M
chmod 444 img
for host in kernel fuse; do
    wappa mount img a --host kernel -o ro
    wappa mount img b --host $host -o ro
    wappa umount a
    refused "already mounted at" wappa mount img a --host kernel
    wappa umount b
done
same "loop devices" "$(losetup -a)" ""
