#!/bin/bash
# Growing, tuning and checking a mount, and discards, in the kernel and on a device under FUSE.
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
# shellcheck source=tests/suites/panics.sh
source tests/suites/panics.sh
cd "$(mktemp -d)"
mkdir mnt
UUID=01234567-89ab-cdef-0123-456789abcdef

takes_less() { (($(du -m image | cut -f 1) < $1)); }
# The successors of a panic and of an upgrade must both know what has changed.
replace_instance() {
    local before
    before=$(recoveries)
    panic_every 1
    stat --file-system mnt >/dev/null
    panic_every 0
    (($(recoveries) > before)) || fail "there was no recovery"
    wappa upgrade mnt --to wappafs --timeout-ms 60000 >/dev/null
}
head -c 20M /dev/urandom >big

step "an image grows"
wappa mkfs image --size 16M >/dev/null
wappa mount image mnt --host kernel -o commit=1
refused "No space" cp big mnt/big
refused "cannot shrink" wappa grow mnt --size 1M
refused "cannot be that large" wappa grow mnt --size 33T
refused "only root" setpriv --bounding-set=-sys_admin wappa grow mnt --size 1G
same "the image's length" "$(stat -c %s image)" $((16 << 20))
same "growing" "$(wappa grow mnt --size 64M)" "mnt: grew the volume from 16 MiB to 64 MiB"
cp big mnt/big
truncate -s 300M image
same "growing" "$(wappa grow mnt)" "mnt: grew the volume from 64 MiB to 300 MiB"

step "it gets a label and a UUID"
wappa tune mnt --label new --uuid $UUID >/dev/null
replace_instance
same "the status" "$(status_of label) $(status_of uuid) $(status_of files)" "new $UUID 2"
cp big mnt/copy
drop_caches
cmp big mnt/big

step "it is checked while in use, and while frozen"
while [[ ! -e stop ]]; do mkdir mnt/dir && touch mnt/dir/{1..20} && fstrim mnt && rm -r mnt/dir; done &
wappa fsck mnt
touch stop
wait $!
fsfreeze --freeze mnt
wappa fsck mnt
fsfreeze --unfreeze mnt

step "it gives deleted space back"
takes_less 40 && fail "the image does not hold its files"
rm mnt/big
eventually takes_less 25
cmp big mnt/copy
wappa umount mnt
wappa fsck image --data
[[ $(wappa probe image) == *UUID=$UUID* ]] || fail "the UUID is lost"

step "one without holes keeps its space"
rm image
fallocate -l 32M image
wappa mkfs image >/dev/null
wappa mount image mnt --host kernel
cp big mnt && sync mnt/big && rm mnt/big
wappa umount mnt
takes_less 32 && fail "the image has lost its space"

for host in kernel fuse; do
    step "a device grows and takes discards: $host"
    rm image
    wappa mkfs image --size 16M >/dev/null
    device=$(losetup --find --show image)
    wappa mount "$device" mnt --host $host -o discard
    refused "too small" wappa grow mnt --size 64M
    truncate -s 64M image
    losetup --set-capacity "$device"
    same "growing" "$(wappa grow mnt)" "mnt: grew the volume from 16 MiB to 64 MiB"
    cp big mnt && sync mnt/big
    takes_less 20 && fail "the device does not hold its file"
    wappa fsck mnt
    rm mnt/big
    wappa umount mnt
    takes_less 8 || fail "nothing was discarded"
    losetup --detach "$device"
    wappa fsck image
done
