#!/bin/bash
# examples/cryptfs on FUSE: its refusals, and every place to which its key or plaintext might stray.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/cryptfs.sh
source tests/suites/cryptfs.sh
cryptfs=$(dirname "$(command -v wappa)")/examples/cryptfs
enter_scratch
make_secrets
fill expected

mount_with() {
    wappa mount image mnt --fs "$cryptfs" -o "reports=$PWD/reports" "$@"
}

step "a volume with plain files is refused, and so is putting the layer on its mount"
wappa mkfs image --size 32M
wappa mount image mnt
touch mnt/file
refused "this mount is not" wappa upgrade mnt --to "$cryptfs"
wappa umount mnt
refused "not encrypted" mount_with -o keyfile=key

step "keys that are no keys"
wappa mkfs image --fs "$cryptfs" --force
head -c 31 key | install -m 600 /dev/stdin short
refused "needs a key" mount_with
refused "needs a key" mount_with -o keyfile=short
refused "cannot read the key file" mount_with -o keyfile=missing
refused "cannot read the key file" mount_with -o keyfile=expected
refused "1 to 4096 bytes" mount_with -o keyfile=/dev/null
refused "1 to 4096 bytes" mount_with -o keyfile=/dev/zero

step "a read-only mount settles no key"
mount_with -o ro,keyfile=wrong
wappa umount mnt

step "a recorded mount, through an upgrade"
mount_with -o keyfile=key --record trace
fill mnt/first
wappa upgrade mnt --to "$cryptfs"
refused "would drop the state of cryptfs" wappa upgrade mnt --to wappafs
dd if=mnt/first/whole iflag=direct bs=1M status=none | cmp - expected/whole
wappa status mnt --json >status.json
for process in supervisor standby_supervisor server standby; do
    pid=$(status_of ${process}_pid)
    keeps_secrets "/proc/$pid/cmdline" "/proc/$pid/environ"
    grep -q "^Max core file size  *0  *0" "/proc/$pid/limits" || fail "the $process can dump core"
done
keeps_secrets status.json /proc/self/mountinfo
wappa umount mnt
wappa replay trace --fs "$cryptfs" --list >calls
for call in Write Read; do grep -q " $call {" calls || fail "the trace has no $call"; done
wappa replay trace --fs "$cryptfs"

step "a key from a pipe outlasts crashes"
head -c 100 key | WAPPA_FAULTS=during,every=2 mount_with -o keyfile=/dev/stdin
fill mnt/second
(($(status_of recoveries) > 0)) || fail "no server died"
wappa umount mnt

step "a wrong key is refused"
refused "not the volume's key" mount_with -o keyfile=wrong

step "it all reads back, with the fullest log"
WAPPA_LOG=trace mount_with -o keyfile=key --foreground 2>log &
eventually wappa status mnt >/dev/null 2>&1
diff -r expected mnt/first
diff -r expected mnt/second
wappa umount mnt
wait $!
grep -q opcode log || fail "nothing was logged"

wappa fsck image --fs "$cryptfs"
keeps_secrets image trace reports/* log
