#!/bin/bash
# Each way in which an upgrade can fail leaves the old version serving, on both hosts.
# vm: --fs tests/fickle
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

install "${TARGET:?}/debug/examples/fickle" /tmp
module=$(echo /usr/lib/modules/*/extra/fickle.ko)

status() { wappa status /mnt | awk -v key="$1" '$1 == key { print $2 }'; }
plan() { setfattr -n user.plan -v "$1" /mnt; }
is_blocked() { (($(status counter.blocked) > 0)); }

# fails TEXT [TO]
fails() {
    refused "$1" wappa upgrade /mnt --to "${2:-$fickle}" --timeout-ms "${patience_ms:-5000}"
    echo "$1" >>/mnt/file
    drop_caches
    same "the file" "$(tail -n 1 /mnt/file)" "$1"
}

# A module whose stub gives wappa_register() another version: `mov $1, %edi` gets a 99.
make_foreign_module() {
    local start
    start=$((16#$(objdump -h "$module" | awk '$2 == ".init.text" { print $6 }')))
    perl -0777 -pe "substr(\$_, $start, 64) =~ s/\\xbf\\x01\\0\\0\\0/\\xbf\\x63\\0\\0\\0/ or die" "$module"
}

make_foreign_module >/tmp/foreign.ko
printf '#!/bin/sh\nprintf "\\143\\0\\0\\0" >&0; sleep 60\n' >/tmp/foreign
chmod +x /tmp/foreign

for host in kernel fuse; do
    if [[ $host == kernel ]]; then fickle=fickle foreign=/tmp/foreign.ko; else fickle=/tmp/fickle foreign=/tmp/foreign; fi
    wappa mount /dev/vda /mnt --host $host --fs $fickle

    step "$host: successors that do not fit"
    fails nosuchfs nosuchfs
    fails "another" $foreign
    fails "is for wappafs" wappafs
    fails "would drop the state of fickle" memfs
    refused "nly root" setpriv --reuid 1000 wappa upgrade /mnt --to memfs

    step "$host: takeovers that go wrong"
    plan keep && fails "asked to keep the mount"
    plan newer && fails "reads fickle's state 1, but gets [2]"
    plan error && fails "asked to refuse"
    plan panic && fails "panicked at"
    plan config && fails "another configuration"
    plan pages && fails "used the mount's pages"
    plan write && fails "read-only"
    cmp -n 4096 /dev/vda /dev/zero
    plan stall && patience_ms=300 fails "in time"

    step "$host: drains that cannot finish"
    plan block
    getfattr -n user.block /mnt/file &>/dev/null &
    eventually is_blocked
    patience_ms=300 fails "a call did not end in time"
    plan block-worker
    wait $!
    eventually is_blocked
    patience_ms=300 fails "a worker's step did not end in time"
    same "upgrades" "$(status upgrades)" 0

    step "$host: after all that one succeeds, and a lock and its waiter carry on"
    plan none
    exec 3<>/mnt/file
    flock --fcntl 3
    flock --fcntl /mnt/file true 3>&- &
    eventually is_blocked
    [[ $host == fuse ]] || fickle=$module
    wappa upgrade /mnt --to "$fickle" 3>&-
    eventually is_blocked
    exec 3>&-
    wait $!
    same "upgrades" "$(status upgrades)" 1
    same "lines" "$(wc -l </mnt/file)" 14
    [[ $host == fuse ]] || same "modules" "$(lsmod | grep -o '^fickle[_ ]')" fickle_
    wappa umount /mnt
done

same "threads" "$(cat /proc/[0-9]*/comm 2>/dev/null | grep -c -e fickle -e takeover)" 0
! logged "leaked" || fail "$(dmesg | grep leaked)"
