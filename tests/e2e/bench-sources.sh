#!/bin/bash
# `wappa bench` measures the servers that lie on a directory, an archive and a bucket, beside their peers.
set -euo pipefail
examples=$(dirname "$(realpath "$(command -v wappa)")")/examples
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/bucket.sh
source tests/suites/bucket.sh
enter_scratch

if ((EUID != 0)); then
    echo "it needs root for a loop device"
    exit 77
fi

# measures ROWS ARG...
measures() {
    TMPDIR=$SCRATCH wappa bench --scale small --rounds 1 "${@:2}" | tee table
    same "rows with a rate" "$(grep -Ec ' (op|MiB)/s ' table)" "$1"
    same "what is left behind" "$(find . -name 'wappa-bench.*')" ""
}

mkdir -p linux/arch/riscv/kernel
seq 100000 | sed 's/^/EXPORT_SYMBOL /' | split --lines 1000 - linux/arch/riscv/kernel/
tar -cf linux.tar linux

step "a directory"
measures 9 --host fuse --source linux.tar --only bindfs,overlayfs,dirfs,untar,git-status,cold-read
measures 4 --host direct --only bindfs,dirfs,create,unlink

step "an archive"
measures 2 --host fuse --source linux.tar --only archive-read --server "$examples/zipfs"

step "a bucket"
install_s3_programs
measures 6 --host fuse --only 'bucket-*' --server "$examples/objectfs"
