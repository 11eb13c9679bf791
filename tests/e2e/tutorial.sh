#!/bin/bash
# The code in docs/guides/tutorial.md fits a new project, and compiles at each step. The soak runs it too.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
# shellcheck source=tests/suites/tutorial.sh
source tests/suites/tutorial.sh

# The dependencies are compiled only once, since this directory outlasts the project.
builds=$(realpath -m "${CARGO_TARGET_DIR:-target}")/tutorial

split_page
cd "$SCRATCH"
wappa new fs myfs
cd myfs
for block in "$SCRATCH"/blocks/*.{rust,diff}; do
    take "$block"
    cargo clippy --quiet --target-dir "$builds" -- --deny warnings
done
