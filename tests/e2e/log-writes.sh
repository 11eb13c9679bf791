#!/bin/bash
# log-writes.sh [STEPS]: both hosts' real writes, with the power cut at each of their flushes.
# kernels: stable
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh
steps=${1:-24} subjects=({kernel,fuse}:data={ordered,cow})

new_disk 32M
in_guest --kernel "$KERNEL" -- log-writes "$steps" "${subjects[@]}"
for subject in "${subjects[@]}"; do
    step "$subject"
    "$target/debug/log-writes" check "$SCRATCH/$subject.log" "$steps" 32
done
