#!/bin/bash
# A crash during and after each request of five programs, 30,000 times for each way of recovering.
# timeout: 10800
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/crashes.sh
source tests/suites/crashes.sh
tinyfs=$(dirname "$(command -v wappa)")/examples/tinyfs
enter_scratch
prepare

seed=0

# campaign FS STANDBY INJECTIONS
campaign() {
    local program when beside backgrounds=(commit checkpoint "commit,recovering") round=0
    for ((injected = 0; injected <= $3; round++)); do
        for program in "${PROGRAMS[@]}"; do
            for when in during after; do
                for beside in "" "${backgrounds[round % 3]}"; do
                    inject "$1" "$2" "$when,$beside,seed=$((++seed))" "$program"
                done
            done
        done
    done
    step "$injected injections on $1 with standby=$2"
}

campaign wappafs-prov on 1000
campaign wappafs-prov shadow 1000
campaign "$tinyfs" on 1000
campaign wappafs on 30000
campaign wappafs shadow 30000
