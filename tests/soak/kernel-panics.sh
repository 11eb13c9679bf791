#!/bin/bash
# Ten thousand panics in the kernel, under real programs.
# timeout: 14400
# kernels: stable latest
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

install_crates
new_disk 1G
in_guest --kernel "$KERNEL" --append "slab_debug=FZP" --timeout 14000 --fs examples/zipfs --package unzip -- panics "${1:-10000}"
