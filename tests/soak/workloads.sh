#!/bin/bash
# Workloads that break young file systems, at their full size.
# timeout: 21600
# kernels: stable latest
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

pack_project "$("$LAB" linux-source)" '*/fs'
new_disk 6G
in_guest --package rocksdb-tools --kernel "$KERNEL" -- workloads full kernel fuse
