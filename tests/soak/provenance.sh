#!/bin/bash
# Provenance on the other kernels, switched often; and how long queries on a million events take.
# timeout: 3600
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

[[ ${1-} == queries ]] || SWITCHES=100 bash tests/e2e/provenance.sh kernel@{stable,latest} fuse@stable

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
