#!/bin/bash
# overwrite.sh [OPTION...]: stray writes to a FUSE server's stack, heap, cache and op log must not
# damage the disk, and must seldom reach an application.
set -euo pipefail

if ((EUID != 0)) || [[ ! -w /dev/fuse ]]; then
    echo "it needs root and /dev/fuse"
    exit 77
fi
# The slice is too short to measure a rate, and a rare wrong answer is allowed.
(($#)) || set -- --effects 80 --tolerate 1
overwrite "$SCRATCH" "$@"
