#!/bin/bash
# The scheduler host: starting and stopping, chosen programs, hints, upgrades and recording.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

cd /tmp
cp /usr/lib/modules/*/extra/faulty.ko "a copy.ko"

start() { wappa sched start --timeout-ms 30000 "$@"; }
loaded() { find /sys/module/wappa_sched/holders -type l -printf '%f\n'; }
as_nobody() { setpriv --reuid nobody --regid nogroup --clear-groups "$@"; }
work() { perf bench sched messaging -g 1 -l 20 >/dev/null; }

step "bad input"
same "the state" "$(wappa sched status)" "state        stopped"
refused "no policy is running" wappa sched stop
refused "no policy is running" wappa sched run -- true
refused "only root" as_nobody wappa sched start faulty
refused "name wfq, shinjuku" start nonesuch
refused "name wfq, shinjuku" start "two words"
refused "loop is not a scheduler" start loop
refused 'faulty has no option "colour"' start faulty -o colour=1 --record unused
refused "takeover takes a whole number" start faulty -o takeover=x
refused "it exists" start faulty --record "a copy.ko"
refused "faulty is not running" client send:1
[[ ! -e unused ]] || fail "a start that failed has left its recording"
same "the policies' modules" "$(loaded)" ""

step "the whole system"
start faulty
refused "faulty is running" start wfq
[[ $(as_nobody wappa sched status --json) == *'"policy":"faulty"'*'"scope":"all"'*'"state":"running"'* ]] ||
    fail "the status is $(wappa sched status --json)"
work
(($(sched_status calls) > 1000)) || fail "the policy has not scheduled that work"

step "hints"
same "echoes" "$(as_nobody client nothing send:7 receive sibling:8 receive timer:9 receive | xargs)" "7 8 9"
same "their order" "$(client queue:1 queue:2 send:3 receive receive receive queue:4 receive | xargs)" "1 2 3 4"
# shellcheck disable=SC2046
same "the oldest of 70" "$(client $(seq -f queue:%g 69) send:70 receive)" 7
refused "faulty refuses the hint" client send:0
refused "only about its own threads" client parent

step "upgrades"
spinners=()
for _ in 1 2 3 4; do
    taskset 2 client spin &
    spinners+=($!)
done
same "notices" "$(client send:1 "shell:wappa sched upgrade 'a copy.ko' >&2" send:2 receive receive | xargs)" "1 2"
[[ $(loaded) == faulty_???????? ]] || fail "these are loaded: $(loaded)"
refused "in use" rmmod "$(loaded)"
refused "a planted panic in init" wappa sched upgrade faulty -o takeover=9
refused "a planted panic in the takeover" wappa sched upgrade faulty -o takeover=1
refused "reads layout 2, but gets [1]" wappa sched upgrade faulty -o takeover=2
refused "the new version would" wappa sched upgrade faulty -o takeover=3
refused "deadlock" wappa sched upgrade faulty -o takeover=4
refused "a planted panic before the pause" wappa sched upgrade faulty -o takeover=6
refused "wfq is not a version of faulty" wappa sched upgrade wfq
# A version that takes no tasks early gets them all in the pause.
wappa sched upgrade faulty -o takeover=7
[[ $(wappa sched upgrade faulty -o takeover=0 --json) == *'"handover_us":'*'"pause_us":'* ]] ||
    fail "the times are not reported"
same "the upgrades" "$(sched_status upgrades) $(loaded)" "3 faulty"
same "the shim's attachments" "$(</sys/kernel/sched_ext/enable_seq)" 1
# Each must still be scheduled in order to end.
kill "${spinners[@]}"
wait

step "a client hears of the stop"
refused "faulty is not running" client "shell:wappa sched stop" receive
same "the state" "$(sched_status state) $(</sys/kernel/sched_ext/state) $(loaded)" "stopped disabled "

step "chosen programs"
start faulty --partial
same "the scope" "$(sched_status scope) $(sched_status tasks)" "partial 0"
refused "the thread is not under faulty" client send:1
same "a child's echo" "$(as_nobody wappa sched run -- sh -c 'client send:5 receive; true')" 5
refused "cannot run nonesuch" wappa sched run -- nonesuch
refused "not under faulty" wappa sched run -- chrt --other 0 client send:1
has_no_tasks() { (($(sched_status tasks) == 0)); }
eventually has_no_tasks
wappa sched stop

step "recording"
start faulty --record "whole trace"
client send:1 receive >/dev/null
wappa sched upgrade faulty
same "the recording" "$(sched_status recording)" on
wappa sched stop
same "the recording" "$(sched_status recording) $(head -c 11 "whole trace" | tr '\0' ' ')" "complete WAPPA SCHED"
(($(stat -c %s "whole trace") > 20 * $(sched_status calls))) || fail "the recording lacks calls"

mount -t tmpfs -o size=8k tmpfs /mnt
start faulty --record /mnt/trace
work
refused "could not be written" wappa sched stop
echo 1 >/sys/module/wappa_sched/parameters/ring_kib
start faulty --record overrun
work
refused "a ring was overrun" wappa sched stop

step "unloading"
eventually rmmod wappa_sched
