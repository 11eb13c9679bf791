#!/bin/bash
# Workloads that break young file systems, at a small size. The soak repeats them all under FUSE.
# kernels: stable
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

pack_project "$("$LAB" sample-source)"
new_disk 1G
in_guest --package rocksdb-tools --kernel "$KERNEL" -- workloads small kernel
in_guest --icount -- big-directory 1600 kernel
