# shellcheck shell=bash
# Helpers for the scripts that run as root in the guest, where /dev/vda and /dev/vdb are scratch disks.

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# Names the checks that follow.
step() {
    echo "[${SECONDS}s] $*"
}

# same WHAT ACTUAL EXPECTED
same() {
    [[ $2 == "$3" ]] || fail "$1: got '$2', expected '$3'"
}

# refused TEXT COMMAND...: the command must fail, and say TEXT.
refused() {
    local text=$1 output
    shift
    if output=$("$@" 2>&1); then fail "$* succeeded"; fi
    [[ $output == *"$text"* ]] || fail "$*: said '$output', expected '$text'"
}

# eventually COMMAND...: the command must come to succeed.
eventually() {
    local try
    for ((try = 0; try < 300; try++)); do
        if "$@"; then return; fi
        sleep 0.1
    done
    fail "$* never succeeded"
}

# logged TEXT: whether the kernel's log holds TEXT.
logged() {
    [[ $(dmesg) == *"$1"* ]]
}

# Makes the next reads come from the file system.
drop_caches() {
    sync
    echo 3 >/proc/sys/vm/drop_caches
}

# status_of KEY: one value from the status of the mount on `mnt`.
status_of() { wappa status mnt | sed -n "s/^$1  *//p"; }

# kernel_status DIR KEY: one value from the status of a mount on the kernel host.
kernel_status() {
    sed -n "s/^$2=//p" "/sys/fs/wappa/$(mountpoint -d "$1")/status"
}

# run_fsx OPERATIONS FILE: fsx 0.3.2 never unmaps after a mapped read, so that one process would slow
# down and then run out of mappings. Each round has its own process and seed.
run_fsx() {
    local left seed=0 round=10000
    for ((left = $1; left > 0; left -= round)); do
        fsx -N $((left < round ? left : round)) -S $((++seed)) -f tests/suites/fsx.toml -P "$SCRATCH" "$2" >/dev/null
    done
    echo "$1 operations, in $seed rounds"
}

# sched_status KEY: one value from `wappa sched status`.
sched_status() {
    wappa sched status | sed -n "s/^$1 *//p"
}
