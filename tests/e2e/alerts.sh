#!/bin/bash
# The alert rules fire when they should, and a real mount has every metric that they use.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
PATH=$PATH:$(realpath -m "${CARGO_TARGET_DIR:-target}")/suites/bin
export XDG_STATE_HOME=$SCRATCH/state

promtool test rules tests/package/alerts.yml
used=$(grep -o 'expr: .*' packaging/alerts.yml | grep -o 'wappa_[a-z_]*')

enter_scratch
wappa mkfs image --size 64M --label $'a"\\\nb'
wappa mount image mnt
wappa scrub mnt
wappa metrics mnt >printed
wappa umount mnt
promtool check metrics <printed
for metric in $used; do grep -q "^$metric{" printed || fail "no mount has $metric"; done
