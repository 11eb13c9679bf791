#!/bin/bash
# Every scheduler benchmark runs in a guest that it boots, and meets the aims that can be judged by
# counting instructions, which no load on this machine disturbs.
# timeout: 3600
set -euo pipefail

wappa-sched-bench | tee "$SCRATCH/table"

# at_most FIGURE SCHEDULER COLUMN LIMIT
at_most() {
    awk -F ' *[|] *' -v figure="$1" -v scheduler="$2" -v column="$3" -v limit="$4" '
        $2 == figure && $3 == scheduler { is_met = $column + 0 <= limit }
        END { if (!is_met) print "FAILED: " figure " under " scheduler " is over " limit; exit !is_met }
    ' "$SCRATCH/table"
}
median=4 ratio=6
at_most pipe wfq $ratio 1.10
at_most "geometric mean" wfq $ratio 1.02
at_most "worst error of a share" wfq $median 5
at_most "requests alone, p99" shinjuku $ratio 0.1
at_most "requests beside batch, p99" shinjuku $ratio 0.1

wappa-sched-bench --cpus 2 --icount pipe --policies wfq,bpf-wfq | tee "$SCRATCH/table"
at_most pipe wfq $ratio 1.10
at_most "round trip" wfq $ratio 1.10

wappa-sched-bench --cpus 4 --icount barriers dispersive rocksdb wakeup cores | tee "$SCRATCH/table"
at_most "requests alone, p99" shinjuku $ratio 0.1
at_most "requests beside batch, p99" shinjuku $ratio 0.1
at_most "wake 40, p99" "locality with hints" $ratio 0.2
at_most "barriers, geometric mean" wfq $ratio 1.02
