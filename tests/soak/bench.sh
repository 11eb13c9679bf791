#!/bin/bash
# Every workload of `wappa bench` runs and checks its results, on every subject of the guest.
# timeout: 7200
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
wappa bench --clock wall --rounds 1 --only ext4,ext4-journal,xfs,btrfs,tmpfs,wappafs,wappafs-cow
wappa bench --host none --rounds 1

cd "$SCRATCH"
step "file systems on a directory and on an archive, in the kernel"
wappa bench --clock wall --rounds 1 --only overlayfs,dirfs,untar,git-status | tee table
same "rows with a rate" "$(grep -Ec '\| (overlayfs|dirfs) +\| +[0-9]' table)" 4
wappa bench --clock wall --rounds 1 --only archive-read | tee table
same "rows with a rate" "$(grep -Ec '\| (fuse-zip|zipfs) +\| +[0-9]' table)" 2

step "a report, on a device"
truncate --size 512M image
wappa vm --disk image -- wappa bench --report --device /dev/vda --rounds 1 --only stat <<<erase
same "the page's charts" "$(grep -c '<svg' wappa-report.html)" 3
same "its rows" "$(grep -Ec '\| (ext4|xfs|btrfs|wappafs) +\| +[1-9]' wappa-report.html)" 8
