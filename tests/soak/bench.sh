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
