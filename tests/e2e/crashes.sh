#!/bin/bash
# Programs do not notice crashes of the server: a seeded slice of what the soak injects.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/crashes.sh
source tests/suites/crashes.sh
tinyfs=$(dirname "$(command -v wappa)")/examples/tinyfs
enter_scratch
prepare

injected=0 seed=0 RANDOM=1
for program in "${PROGRAMS[@]}"; do
    step "$program"
    inject wappafs on "during,every=4,seed=$((++seed))" "$program"
    inject wappafs on "after,commit,recovering,every=4,seed=$((++seed))" "$program"
    inject wappafs shadow "during,checkpoint,every=4,seed=$((++seed))" "$program"
    inject wappafs-prov shadow "during,every=6,seed=$((++seed))" "$program"
    inject "$tinyfs" on "during,every=6,seed=$((++seed))" "$program"
done
echo "$injected injections"

step "random kills"
kill_at_random 40
kill_at_random 20 direct
