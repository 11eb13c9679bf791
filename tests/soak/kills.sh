#!/bin/bash
# kills.sh [KILLS]: five programs, while the processes of a FUSE mount and of a direct one are killed at random.
# timeout: 3600
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/crashes.sh
source tests/suites/crashes.sh
enter_scratch
prepare

for host in fuse direct; do
    step "$host"
    kill_at_random "${1:-1000}" "$host"
done
