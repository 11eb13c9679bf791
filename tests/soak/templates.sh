#!/bin/bash
# The templates for file systems with no disk format, from `wappa new` to `wappa test`.
# timeout: 3600
set -euo pipefail
# shellcheck source=tests/suites/projects.sh
source tests/suites/projects.sh
git archive --output "$SCRATCH/docs.zip" HEAD docs
cd "$SCRATCH"

step "on a directory"
wappa new fs mirror --template dir
(cd mirror && wappa test)

step "on an archive, with serde_json in the kernel"
wappa new fs unzipper --template archive
(
    cd unzipper
    refused "give --image" wappa test --host fuse
    cargo add --quiet serde_json --no-default-features --features alloc
    sed -i '/fn init(/a let _ = core::hint::black_box(serde_json::from_slice::<serde_json::Value>(core::hint::black_box(b"[]")));' src/lib.rs
    wappa test --image ../docs.zip
)

step "on a service"
wappa new fs bucket --template object
(cd bucket && wappa build)
