#!/bin/bash
# pjdfstest and a short fsx, on both hosts and both kernels, and then with provenance.
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

install_crates
new_disk 1G
for kernel in stable latest; do
    in_guest --kernel $kernel --cpus 1 -- posix 2000 kernel fuse
done
FS=wappafs-prov in_guest --cpus 1 -- posix 200 kernel fuse
