#!/bin/sh
# Puts the whole guest under a policy, with work to do. Stopping fails if the policy has fallen back.
set -eu
wappa sched start "$1" --options="$2" --timeout-ms 30000
perf bench sched messaging --group 1 --nr_loops 20 >/dev/null
wappa sched stop
