# shellcheck shell=bash
# Checks of tests/livefs that hold on every host. It is mounted on `mnt`.

has_waits() { [[ $(<mnt/waits) == "$1" ]]; }

# is_readable FILE SECONDS
is_readable() {
    perl -e 'open F, "<", shift or die; vec($in, fileno F, 1) = 1; exit(select($in, undef, undef, shift) < 1)' "$@"
}

seek() { perl -e 'open F, "<", shift and sysseek F, 1, 0 or die $!' "$1"; }

check_open_files() {
    local first second words
    step "each open file has its state, and a size of zero hides no data"
    exec 3<mnt/handle 4<mnt/handle
    read -r -u 4 second words
    read -r -u 3 first _
    exec 3<&- 4<&-
    same "the size" "$(stat -c %s mnt/handle)" 0
    same "the second file" "$second $words" "$((first + 1)) abc"
    seek mnt/handle
    refused "Illegal seek" seek mnt/waits
}

# This opens the gate.
check_waiting() {
    local reader poller
    step "a slow read delays no other, and poll wakes up"
    if is_readable mnt/gate 0.1; then fail "the gate is readable already"; fi
    is_readable mnt/gate 60 &
    poller=$!
    cat mnt/slow >passed &
    reader=$!
    eventually has_waits 1
    sleep 0.5
    echo >mnt/gate
    wait $reader
    wait $poller
    same "the slow file" "$(<passed)" passed
}
