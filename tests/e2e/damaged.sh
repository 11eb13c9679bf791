#!/bin/bash
# damaged.sh [IMAGES_OF_EACH_SORT]: the fuzzer's damaged images, mounted and used in the kernel.
# kernels: stable
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

mkdir "$SCRATCH/images"
WAPPA_KEEP_IMAGES=$SCRATCH/images cargo test --quiet --workspace --locked --test volume fuzz::
(cd "$SCRATCH/images" && for ((seed = 0; seed < ${1:-4}; seed++)); do ls -- *-$seed; done) |
    tar --create --sparse --file "$SCRATCH/disk" -C "$SCRATCH/images" --files-from -
in_guest --kernel "$KERNEL" --append "slab_debug=$SLAB_DEBUG" -- damaged
