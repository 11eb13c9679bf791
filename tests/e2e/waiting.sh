#!/bin/bash
# Under FUSE: calls that wait for a slow back end, signals to their callers, poll and uncached files.
# timeout: 120
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/live.sh
source tests/suites/live.sh
server=$(dirname "$LAB")/livefs
enter_scratch

# handling_signal CALL: makes the call on `slow` with a handler for SIGUSR1, and prints the outcome.
handling_signal() {
    exec perl -MPOSIX -e 'sigaction SIGUSR1, POSIX::SigAction->new(sub {});
        open F, "+<", "mnt/slow" or die; print eval(shift) ? "done" : $!' "$1"
}

wappa mount none mnt --fs "$server"
check_open_files

step "many waits hold few threads, and last through an upgrade and a crash"
readers=()
for _ in {1..100}; do
    cat mnt/slow &
    readers+=($!)
done
eventually has_waits 100
(($(status_of counter.fuse_threads) < 20)) || fail "$(status_of counter.fuse_threads) threads"
wappa upgrade mnt --to "$server"
eventually has_waits 100
kill -KILL "$(status_of server_pid)"
eventually has_waits 100

step "a program that is killed does not hang, and the file system hears of it"
kill -KILL "${readers[@]}"
wait 2>/dev/null
eventually has_waits 0
(handling_signal 'syswrite F, "x"') &
eventually has_waits 1
kill -TERM $!
wait
eventually has_waits 0

step "a signal with a handler interrupts a read, but no change"
# shellcheck disable=SC2016 # Perl expands it.
(handling_signal 'sysread F, $_, 9') >reader &
eventually has_waits 1
kill -USR1 $!
wait
same "the read" "$(<reader)" "Interrupted system call"
(handling_signal 'syswrite F, "x"') >writer &
eventually has_waits 1
kill -USR1 $!
sleep 2
has_waits 1 || fail "the write was given up"
echo >mnt/gate
wait
same "the write" "$(<writer)" "done"

wappa umount mnt
wappa mount none mnt --fs "$server"
check_waiting
wappa umount mnt
