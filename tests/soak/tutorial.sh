#!/bin/bash
# Follows docs/guides/tutorial.md to the letter, with the `wappa` on the PATH.
# timeout: 3600
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
# shellcheck source=tests/suites/tutorial.sh
source tests/suites/tutorial.sh

split_page
mkdir "$SCRATCH/empty"
cd "$SCRATCH/empty"
for block in "$SCRATCH"/blocks/*; do take "$block"; done
