#!/bin/bash
# posix.sh [FS:HOST...]: pjdfstest and a short fsx. By default the two kernels share the four
# combinations of wappafs and host, so that each kernel runs both hosts.
# kernels: stable latest
# soak-kernels: 7.2
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

if (($# == 0)); then
    case $KERNEL in
    stable) set -- wappafs:fuse wappafs-prov:kernel dirfs:kernel ;;
    *) set -- wappafs:kernel wappafs-prov:fuse ;;
    esac
fi
install_crates
new_disk 1G
in_guest --kernel "$KERNEL" --cpus 1 -- posix 500 "$@"
