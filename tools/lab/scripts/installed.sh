#!/bin/sh
# Runs in the Debian tree: installed.sh RELEASE takes a kernel of this machine, of which /mnt/files has
# a copy, and leaves in /mnt its boot files and layer.img with its modules.
set -eu
cd /mnt
install -D /usr/bin/busybox files/usr/bin/busybox
# Only Debian's kernels for x86 are known to start without their own unpacker.
if [ "$(dpkg --print-architecture)" = amd64 ]; then unpack_kernel() { cat "$1"; }; fi
pack_kernel "$1"
rm -r files
