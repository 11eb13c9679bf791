#!/bin/bash
# provenance.sh [HOST@KERNEL...]: the provenance layer, its tracker and the queries, in the guest.
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

(($#)) || set -- kernel@stable fuse@latest
pack_project "$("$LAB" sample-source)"
new_disk 256M
for subject; do
    # shellcheck disable=SC2086 # It is a list of words.
    in_guest --kernel "${subject#*@}" -- provenance "${subject%@*}" ${PARTS:-untracked tracked crowded careful_remakes c_project switched_under_load}
done
