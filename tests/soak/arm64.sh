#!/bin/bash
# arm64.sh [PART...]: the hosts on arm64, under emulation.
# timeout: 7200
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh
(($#)) || set -- volumes_move posix upgrades recovery large_pages

scripts/install-deps.sh gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-system-arm
target=$("$LAB" cross arm64 build --quiet --locked --package wappa-cli)

install_crates() {
    "$LAB" cross arm64 install --quiet --locked --root "$target/suites" --debug \
        --config profile.dev.opt-level=1 --config profile.dev.debug=false pjdfstest@0.2.2 fsx@0.3.2 >/dev/null
}

# Each side checks the checksums that the other has written.
volumes_move() {
    local mnt=$SCRATCH/mnt
    new_disk 64M
    mkdir "$mnt"
    head -c 5M /dev/urandom >"$SCRATCH/data"
    wappa mkfs "$SCRATCH/disk" --force
    wappa mount "$SCRATCH/disk" "$mnt"
    cp "$SCRATCH/data" "$mnt/x86"
    wappa umount "$mnt"
    # shellcheck disable=SC2016 # It is for the guest.
    wappa vm --arch arm64 --disk "$SCRATCH/disk" --share "$SCRATCH" --timeout 10m -- sh -ec '
        test "$(uname -m)" = aarch64
        for host in kernel fuse direct; do
            wappa mount /dev/vda /mnt --host $host
            cmp "$0" /mnt/x86 && cp "$0" /mnt/$host
            wappa umount /mnt
        done' "$SCRATCH/data"
    wappa fsck "$SCRATCH/disk" --data
    wappa mount "$SCRATCH/disk" "$mnt"
    for host in kernel fuse direct; do cmp "$SCRATCH/data" "$mnt/$host"; done
    wappa umount "$mnt"
}

posix() {
    install_crates
    new_disk 1G
    in_guest --arch arm64 --cpus 1 -- posix 2000 wappafs:kernel wappafs:fuse
}

upgrades() {
    install_crates
    pack_project "$("$LAB" sample-source)"
    new_disk 1G
    in_guest --arch arm64 --fs examples/tally/v1 --fs examples/tally/v2 --append slab_debug=FU,kmalloc-* -- upgrades 6
}

recovery() {
    "$LAB" cross arm64 build --quiet --locked --package wappa-cli --package probefs --bins --example probefs-server >/dev/null
    truncate --size 1G "$SCRATCH"/vd{a,b}
    wappa vm --arch arm64 --fs hosts/kernel/tests/probefs --fs hosts/kernel/tests/plantedfs --package unzip --timeout 30m --disk-cache unsafe \
        --disk "$SCRATCH/vda" --disk "$SCRATCH/vdb" -- env "TARGET=$target" bash tests/guest/kernel-recovery.sh
}

large_pages() {
    install_crates
    refused "needs pages of 4 KiB" wappa vm --arch arm64-16k --fs memfs -- true
    # shellcheck disable=SC2016 # It is for the guest.
    wappa vm --arch arm64-16k --timeout 10m -- bash -ec '(($(getconf PAGESIZE) == 16384)); scripts/try.sh /tmp' |
        grep "A standby took over"
    new_disk 1G
    in_guest --arch arm64-16k --cpus 1 -- posix 2000 wappafs:fuse
}

for part; do
    step "$part"
    $part
done
