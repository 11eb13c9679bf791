#!/bin/bash
# On a kernel without sched_ext, every command says so, and no scheduler is installed.
# kernels: stable
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

if [[ -d /sys/kernel/sched_ext ]]; then echo "this kernel has sched_ext" && exit 77; fi

for command in "start wfq" "upgrade wfq" stop status "run -- true"; do
    read -ra words <<<"$command"
    refused "this kernel ($(uname -r)) has no sched_ext" wappa sched "${words[@]}"
done
same "the schedulers' modules" "$(find /usr/lib/modules/*/extra -name 'wfq.ko' -o -name '*sched*')" ""
