#!/bin/bash
# `wappa doctor --test-kernel` and `wappa vm --installed-kernel`, with the kernels of Debian 12.
# timeout: 3600
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

if ((EUID != 0)) || ! grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
    echo "it needs root on Debian 12"
    exit 77
fi

# newest SERIES prints a release.
newest() {
    apt-cache pkgnames linux-headers- | sed -En "s/^linux-headers-($1\.[0-9]+[-+][a-z0-9]+-amd64)$/\1/p" | sort -V | tail -n 1
}

# unpack PACKAGE...: into $SCRATCH, so that this machine's own kernels stay as they are.
unpack() (
    cd "$SCRATCH"
    apt-get -qq -o APT::Sandbox::User=root download "$@"
    for package in ./*.deb; do dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink; done
    rm ./*.deb
)
mkdir -p "$SCRATCH/usr/lib"
ln -s usr/lib "$SCRATCH/lib"

step "bad input"
refused "has no kernel's modules" wappa doctor --test-kernel 2.6.32
refused "has no kernel's modules" wappa vm --installed-kernel ./docs -- true

step "the servers on 6.1"
release=$(newest '6\.1')
unpack "linux-image-$release-unsigned"
old=$SCRATCH/lib/modules/$release
refused "install the kernel's headers first" wappa doctor --test-kernel "$old"
disk=$SCRATCH/disk
wappa mkfs "$disk" --size 64M
# shellcheck disable=SC2016 # It is for the guest.
wappa vm --installed-kernel "$old" --disk "$disk" --timeout 10m -- bash -ec '
    [[ $(uname -r) == 6.1.* ]]
    wappa mount /dev/vda /mnt
    cp -r /usr/include/linux /mnt
    wappa upgrade /mnt --to wappafs-prov
    diff -r /usr/include/linux /mnt/linux
    wappa umount /mnt'
wappa fsck "$disk" --data

step "a kernel is tested, and admitted"
release=$(newest '6\.12')
unpack "linux-image-$release-unsigned" "linux-headers-$release" "linux-headers-${release%-*}-common" "linux-kbuild-${release%-*}"
sed -i "s|/usr/src|$SCRATCH&|" "$SCRATCH/usr/src/linux-headers-$release/Makefile"
ln -sfT "$SCRATCH/usr/src/linux-headers-$release" "$SCRATCH/lib/modules/$release/build"
admission=/var/lib/wappa/admitted/$(wappa --version | cut -d ' ' -f 2)/6.12
trap 'rm -f "$admission"' EXIT
wappa doctor --test-kernel "$SCRATCH/lib/modules/$release"
same "what is admitted" "$(<"$admission")" "$release"
