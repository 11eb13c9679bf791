#!/bin/bash
# Provenance on both hosts and kernels, switched often; and how long queries on a million events take.
# timeout: 7200
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

if [[ ${1-} != queries ]]; then
    pack_project "$("$LAB" sample-source)"
    new_disk 256M
    for subject in {kernel,fuse}@{stable,latest}; do
        SWITCHES=100 in_guest --kernel "${subject#*@}" -- provenance "${subject%@*}" \
            untracked tracked crowded careful_remakes c_project switched_under_load
    done
fi

cargo build --quiet --release --locked --package wappa-cli
PATH=$target/release:$PATH
cd "$SCRATCH"
mkdir mnt
wappa mkfs image --size 4G
wappa mount image mnt --fs wappafs-prov
"$target/debug/workload" big-directory mnt/made 100000
cp -r mnt/made mnt/copied
find mnt/copied -type f -print0 | wc --files0-from=- --words >mnt/joined
first=$(find mnt/made -type f -print -quit)
cat "$first" >mnt/small
echo "$(wappa prov log mnt | wc -l) events"
TIMEFORMAT='%R s'
for query in "why mnt/small" "why mnt/joined" "why mnt/joined --json" "impact $first"; do
    echo -n "$query: "
    # shellcheck disable=SC2086 # It is a list of words.
    time wappa prov $query >answer
    grep -Eq "made|joined" answer || fail "the answer is $(head -c 200 answer)"
done 2>&1
wappa umount mnt
wappa fsck image
