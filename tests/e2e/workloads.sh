#!/bin/bash
# Workloads that break young file systems, at a small size.
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

pack_project "$("$LAB" sample-source)"
new_disk 1G
for kernel in stable latest; do
    in_guest --package rocksdb-tools --kernel $kernel -- workloads small kernel fuse
done
in_guest --icount -- big-directory 2400 kernel fuse
