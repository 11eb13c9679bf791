#!/bin/bash
# The cost of recording wfq, counted in instructions.
set -euo pipefail
if [[ ! ${WAPPA_VM-} ]]; then
    exec wappa vm --kernel latest --icount --timeout 14m -- bash "$0"
fi
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

pipe_us() { perf bench sched pipe -l 5000 | awk '$2 == "usecs/op" { print $1 }'; }
holds() { [[ $(bc <<<"$1") == 1 ]] || fail "not so: $1"; }

# The kernel is busy for a while after it boots.
sleep 20
default=$(pipe_us)
wappa sched start wfq --record /tmp/trace
recorded=$(pipe_us)
wappa sched stop
echo "recording: $(($(stat -c %s /tmp/trace) / $(sched_status calls))) bytes a call"
wappa sched start wfq --timeout-ms 30000
plain=$(pipe_us)
echo "a round trip through a pipe: $default us by default, $plain us under wfq, $recorded us recorded"
holds "$recorded < 2 * $plain"
wappa sched stop
