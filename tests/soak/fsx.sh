#!/bin/bash
# A million operations of fsx on each host.
# timeout: 21600
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

install_crates
new_disk 1G
for kernel in stable latest; do
    in_guest --kernel $kernel --cpus 1 -- posix 1000000 wappafs:kernel
done

# FUSE needs no guest, and is many times faster without one.
step "fuse: fsx, 1000000 operations"
mkdir "$SCRATCH/mnt"
wappa mkfs "$SCRATCH/disk" --force
wappa mount "$SCRATCH/disk" "$SCRATCH/mnt"
PATH=$target/suites/bin:$PATH run_fsx 1000000 "$SCRATCH/mnt/fsx"
wappa umount "$SCRATCH/mnt"
wappa fsck "$SCRATCH/disk"
