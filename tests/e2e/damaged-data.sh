#!/bin/bash
# damaged-data.sh [IMAGES [HOST...]]: images with damaged file data give no wrong byte.
# guest/checksums.sh has the short run on the kernel host.
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

if ((EUID != 0)) || [[ ! -w /dev/fuse ]]; then
    echo "it needs root and /dev/fuse"
    exit 77
fi
(($#)) || set -- 30 fuse direct
mkdir "$SCRATCH/mnt"
for host in "${@:2}"; do
    if [[ $host == kernel ]]; then
        wappa vm --cpus 1 -- sh -c "modprobe brd rd_size=16384 && cp '$target/debug/damaged-data' /tmp &&
            /tmp/damaged-data run kernel /dev/ram0 /mnt $1" </dev/null
    else
        damaged-data run "$host" "$SCRATCH/$host.img" "$SCRATCH/mnt" "$1"
    fi
done
