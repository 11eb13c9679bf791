#!/bin/bash
# 100 kills and 100 upgrades of each file system that has no store.
# timeout: 3600
set -euo pipefail
(SCRATCH=$(mktemp -d -p "$SCRATCH") && bash tests/e2e/stateless.sh 100)
bash tests/e2e/objectfs.sh 100
