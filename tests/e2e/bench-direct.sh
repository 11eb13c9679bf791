#!/bin/bash
# `wappa bench --host direct` runs each kind of workload, and really through the direct transport.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
enter_scratch

step "bad arguments"
refused 'add --host direct' wappa bench --only ycsb-a
refused 'add --host direct' wappa bench --host fuse --workers 2
refused '--pin' wappa bench --host direct --pin first

if ((EUID != 0)); then
    echo "it needs root for a loop device"
    exit 77
fi

# figure WORKLOAD SUBJECT COLUMN: the number in that cell of the table.
figure() {
    awk -F ' *[|] *' -v workload="$1" -v subject="$2" -v head="$3" '
        $2 == "Workload" { for (i = 2; i < NF; i++) if ($i == head) column = i }
        $2 != "" { current = $2 }
        current == workload && $3 == subject { print $column + 0 }' table
}

bench() {
    TMPDIR=$SCRATCH wappa bench --host direct --scale small --rounds 1 "$@" | tee table
}

step "against ext4"
workloads=(create list sqlite-commit open-close append-fsync direct-read ycsb-a ycsb-e read-shared-cold-x2 write-private-cold-x4)
bench --only "$(IFS=, && echo "${workloads[*]}")"
for workload in "${workloads[@]}"; do
    for subject in ext4 wappafs; do
        [[ $(figure "$workload" $subject CPU) == *[1-9]* ]] || fail "$workload on $subject took no CPU time"
    done
    (($(figure "$workload" wappafs "Direct requests") > 0)) || fail "$workload made no direct request"
done
(($(figure create wappafs "FUSE requests") < 100)) || fail "the creates went through the kernel"

step "the manager's rivals, and fixed workers"
bench --only shifting-x6,wappafs-dedicated,wappafs-round-robin,wappafs --workers 2
for expected in wappafs-dedicated=6 wappafs-round-robin=3 wappafs=2; do
    same "the workers of ${expected%=*}" "$(figure shifting-x6 "${expected%=*}" Workers)" "${expected#*=}"
done

step "FUSE's own limit"
TMPDIR=$SCRATCH wappa bench --host fuse --scale small --rounds 1 --only null,create,new-stat,rename,unlink | tee table
same "rows with a rate" "$(grep -Ec '\| null +\| +[1-9]' table)" 4

step "a busy machine"
TMPDIR=$SCRATCH wappa bench --host fuse --scale small --rounds 1 --only wappafs,create --busy | tee table
grep -q 'all CPUs busy' table
[[ $(figure create wappafs CPU) == *[1-9]* ]] || fail "the creates took no CPU time"
refused 'add --host fuse' wappa bench --busy

step "crashes"
TMPDIR=$SCRATCH wappa bench --host fuse --scale small --rounds 1 --only wappafs,crash-p99 --json | grep -q '"workload":"crash-p99"'
same "what is left behind" "$(find . -name 'wappa-bench.*')" ""
