#!/bin/bash
# A policy goes on when CPUs come and go.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

cd /tmp

has_restarted() { [[ "$(sched_status state) $(sched_status restarts)" == "running $1" ]]; }

# hotplug enable|disable CPU RESTARTS
hotplug() {
    chcpu "--$1" "$2" >/dev/null
    eventually has_restarted "$3"
}

works_on() { taskset --cpu-list "$1" perf bench sched pipe -l 20 >/dev/null; }

start_load() {
    load=()
    for _ in 1 2 3 4 5; do
        client doze &
        load+=($!)
    done
    client spin &
    load+=($!)
}

# Each task must still be scheduled in order to end.
end_load() {
    kill "${load[@]}"
    wait
}

step "a CPU that was offline at the start, and others that go and come back"
attachments=$(</sys/kernel/sched_ext/enable_seq)
chcpu --disable 3
wappa sched start wfq --timeout-ms 30000 --record trace
start_load
hotplug enable 3 1
works_on 3
hotplug disable 1 2
hotplug disable 3 3
works_on 2
# An upgrade checks that the policy holds exactly the tokens that it was given.
wappa sched upgrade wfq
hotplug enable 1 4
hotplug enable 3 5
works_on 1,3
end_load
same "the shim's attachments" "$(</sys/kernel/sched_ext/enable_seq)" $((attachments + 1))
wappa sched stop
[[ $(wappa replay trace) == *"calls went as recorded" ]] || fail "the replay differs"

policies=(arbiter)
[[ $SUITE_NAME != soak ]] || policies=(wfq shinjuku locality arbiter)
for policy in "${policies[@]}"; do
    step "changes in quick succession, under $policy"
    wappa sched start "$policy" --timeout-ms 30000
    start_load
    for _ in 1 2; do chcpu --disable 1-3 && chcpu --enable 1-3; done >/dev/null
    works_on 3
    end_load
    wappa sched upgrade "$policy"
    wappa sched stop
done

step "a restart disconnects clients, since the policy has forgotten their hints"
wappa sched start faulty --timeout-ms 30000
refused "faulty is not running" client "shell:chcpu --disable 2" receive
hotplug enable 2 2
wappa sched stop
