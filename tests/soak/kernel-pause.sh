#!/bin/bash
# Prints the pauses of the kernel host's recoveries, by counted instructions.
# timeout: 3600
# kernels: stable
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

new_disk 1G
in_guest --kernel "$KERNEL" --icount --timeout 3500 -- pause
