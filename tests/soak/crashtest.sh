#!/bin/bash
# All the crash explorer's workloads.
# timeout: 14400
set -euo pipefail
cargo build --quiet --release --locked --package wappa-cli
wappa=${CARGO_TARGET_DIR:-target}/release/wappa
"$wappa" crashtest --long 500
"$wappa" crashtest --seed 1 --one-in 10 -o data=cow
"$wappa" crashtest --seed 2 --depth 1 --fs fs/wappafs
"$wappa" crashtest --seed 3 --one-in 10 --fs wappafs-prov
"$wappa" crashtest --seed 4 --one-in 10 --format 1
"$wappa" crashtest --seed 5 --one-in 10 --format 1 --upgrade-format
