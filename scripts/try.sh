#!/bin/bash
# A volume on FUSE is upgraded and forked, and its server is killed, while a program keeps writing to it.
# `make try` builds the command and runs this. It needs neither root nor a VM.
#
# try.sh [DIR] works in DIR, by default target/try, with the `wappa` on the PATH.
set -euo pipefail

step() {
    if [[ -t 1 ]]; then printf '\n\e[1m%s\e[0m\n' "$*"; else printf '\n%s\n' "$*"; fi
}

show() {
    echo "\$ $*"
    "$@"
}

fail() {
    echo "try: $*" >&2
    exit 1
}

status() { wappa status mnt | sed -n "s/^$1  *//p"; }

# Appends numbers through one descriptor, which has to stay valid throughout.
write_numbers() {
    local number=0
    until [[ -e stop ]]; do
        echo $((++number))
        sleep 0.002
    done >mnt/numbers
    echo $number >written
}

# Returns once the writer has got further.
await_writer() {
    local before
    before=$(wc -l <mnt/numbers)
    while (($(wc -l <mnt/numbers) < before + 20)); do
        kill -0 "$writer" 2>/dev/null || fail "the writer has failed"
        sleep 0.02
    done
    echo "The writer is at line $(wc -l <mnt/numbers)."
}

dir=${1:-${CARGO_TARGET_DIR:-target}/try}
mkdir -p "$dir/mnt"
cd "$dir"
if findmnt --mountpoint mnt >/dev/null; then wappa umount mnt; fi
rm -f stop written

step "1. Make a volume, mount it, and start a program that keeps writing to it"
show wappa mkfs disk.img --size 256M --force
show wappa mount disk.img mnt -o reports=reports || fail "\`wappa doctor\` says what this machine lacks"
trap ': >stop; wait; wappa umount mnt' EXIT
: >mnt/numbers
write_numbers &
writer=$!
await_writer

step "2. Replace the file system's code with a version that records where files come from"
show wappa upgrade mnt --to wappafs-prov
await_writer
show cp mnt/numbers mnt/copy
show wappa prov why mnt/copy

step "3. Kill the server"
if [[ -n $(status standby_pid) ]]; then
    show kill -KILL "$(status server_pid)"
    await_writer
    echo "A standby took over in $(status last_recovery_us) microseconds."
else
    echo "This is skipped, since recovery needs Linux 6.9."
fi

step "4. Fork the volume, break the fork, and undo that"
show wappa subvolume snapshot mnt mnt/before
show wappa subvolume fork mnt/before mnt/work
show rm mnt/work/copy
show wappa subvolume diff mnt/before mnt/work
show wappa subvolume restore mnt/work mnt/before
show cmp mnt/copy mnt/work/copy
await_writer

step "5. Check that no write was lost"
: >stop
wait "$writer" || fail "the writer has failed"
trap - EXIT
show wappa umount mnt
show wappa fsck disk.img
wappa mount disk.img mnt -o reports=reports
trap 'wappa umount mnt' EXIT
seq "$(<written)" | cmp - mnt/numbers
echo "All $(<written) lines are there."

step "Done. To look around:"
printf '  export PATH=%q:%s\n' "$(dirname "$(command -v wappa)")" "\$PATH"
printf '  cd %q && wappa mount disk.img mnt\n' "$PWD"
