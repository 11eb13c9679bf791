#!/bin/bash
# examples/netfs: one export, with a client on each host.
# vm: --fs examples/netfs
# kernels: latest
# soak-kernels: stable
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
client=$TARGET/debug/examples/netfs address=127.0.0.1:7450
# Every call is encrypted by an emulated CPU, so each file and each transaction takes long.
case ${SUITE_NAME-} in
soak) sources=$PWD/examples/netfs updates=15 ;;
*) sources=$PWD/examples/netfs/export/tests updates=3 ;;
esac
EIO="Input/output error"
cd "$(mktemp -d)"
mkdir kernel fuse direct
modprobe wappa measure_stack=1

start_export() {
    "$TARGET/debug/netfs-export" /dev/vda --keyfile key "$@" >said &
    server=$!
    eventually grep -q "exporting wappafs at $address" said
}

can_list() { ls "$1" &>/dev/null; }
free_blocks() { stat -f -c %f kernel; }
has_room() { (($(free_blocks) > $1)); }

step "mounts that cannot work"
printf '%064d\n' 0 | install -m 600 /dev/stdin wrong
refused "check that netfs-export listens" wappa mount $address kernel --host kernel --fs wappa-netfs -o keyfile=wrong
refused "is not an address" wappa mount example:7450 fuse --fs "$client"
wappa mkfs /dev/vda --size 64M
start_export
install -m 644 key public
head -c 63 key | install -m 600 /dev/stdin short
for host in kernel fuse; do
    fs=$client
    [[ $host == fuse ]] || fs=wappa-netfs
    try=(wappa mount "$address" "$host" --host "$host" --fs "$fs")
    refused "needs the server's key" "${try[@]}"
    refused "cannot read the key file" "${try[@]}" -o keyfile=missing
    refused "every user can read" "${try[@]}" -o keyfile=public
    refused "64 hexadecimal digits" "${try[@]}" -o keyfile=short
    refused "has another key" "${try[@]}" -o keyfile=wrong
done

step "the key's file is read once, and the key shows nowhere"
sed 's/$/\r/' key | install -m 600 /dev/stdin copy
mount -t wappa-netfs -o keyfile=copy $address kernel
wappa mount $address fuse --fs "$client" -o keyfile=copy --record trace
tr -d '\n' <key | wappa mount $address direct --fs "$client" --host direct -o keyfile=/dev/stdin
rm copy
{ cat said trace /proc/mounts /sys/fs/wappa/*/status && ps -efww && dmesg && wappa status fuse; } >shown
same "the key's appearances" "$(grep -acF "$(head -c 16 key)" shown)" 0

step "each client sees what the others have closed"
cp -r "$sources" kernel/tree
diff -r "$sources" fuse/tree
for writer in kernel fuse direct; do
    # The same size each time, so that a stale cache would look right.
    wappa run -- sh -c "printf '%9s' $writer >$writer/file"
    same "what $writer wrote" "$(wappa run -- cat {kernel,fuse,direct}/file | xargs)" "$writer $writer $writer"
    echo "$writer" >>"$writer/log"
done
same "the appends" "$(xargs <kernel/log)" "kernel fuse direct"
mv fuse/tree fuse/moved
[[ ! -e kernel/tree ]] || fail "the old name is still there"
diff -r "$sources" kernel/moved
rm -r kernel/moved
same "the listing" "$(echo fuse/*)" "fuse/file fuse/log"

step "locks hold across clients, with what was written under them"
for holder in kernel fuse direct; do
    exec 3>>"$holder/file"
    flock --fcntl 3
    for dir in kernel fuse direct; do refused "" flock --fcntl --nonblock $dir/file true 3>&-; done
    flock --fcntl --unlock 3
    flock 3
    for dir in kernel fuse direct; do refused "" flock --nonblock $dir/file true 3>&-; done
    exec 3>&-
    flock --timeout 60 kernel/file true
done
sqlite3 kernel/db 'create table counter(n); insert into counter values (0)'
counters=()
for dir in kernel fuse direct; do
    seq "$updates" | sed 's/.*/update counter set n = n + 1;/' | sqlite3 -bail -cmd '.timeout 600000' $dir/db &
    counters+=($!)
done
for counter in "${counters[@]}"; do wait "$counter"; done
same "the count" "$(sqlite3 fuse/db 'select n from counter; pragma integrity_check' | xargs)" "$((3 * updates)) ok"
# A write under a lock must not bring along the stale bytes beside it.
printf -- -- >kernel/pair
exec 3<>kernel/pair
flock --fcntl --shared 3
printf a >&3
printf b | dd of=fuse/pair bs=1 seek=1 conv=notrunc status=none
exec 3>&-
same "neighbouring writes" "$(<fuse/pair)" ab

step "setuid bits and devices count only if a mount asks for them"
install -m 4755 -o 7 "$(command -v id)" fuse/id
mknod fuse/null c 1 3
for dir in fuse direct; do same "the user on $dir" "$($dir/id -u)" 0; done
for dir in kernel fuse direct; do refused "Permission denied" cat $dir/null; done
refused "Permission denied" kernel/id -u
logged "mount with nosuid" || fail "the refusal is not explained"
wappa umount direct
mkdir other
for host in kernel fuse; do
    fs=$client
    [[ $host == fuse ]] || fs=wappa-netfs
    wappa mount $address other --host $host --fs "$fs" -o keyfile=key,dev
    same "the user on $host" "$(other/id -u)" 0
    cat other/null
    wappa umount other
    wappa mount $address other --host $host --fs "$fs" -o keyfile=key,suid
    same "the user on $host, with suid" "$(other/id -u)" 7
    refused "Permission denied" cat other/null
    wappa umount other
done

step "a replay leaves the server alone"
wappa mount $address other --fs "$client" -o keyfile=key --record short-trace
mkdir other/once
wappa umount other
rmdir fuse/once
refused "needs the network" wappa replay short-trace --fs "$client"
[[ ! -e fuse/once ]] || fail "the call was made again"
wappa replay short-trace --fs "$client" --list >calls
grep -q Mkdir calls || fail "the trace cannot be read"

step "a deleted file lasts while another client has it open"
head -c 2M /dev/urandom >expected
cp expected kernel/large
exec 3<kernel/large
rm fuse/large
sync kernel
before=$(free_blocks)
cmp - expected <&3
exec 3<&-
eventually has_room $((before + 500))

step "upgrades, under open files"
exec 3>>kernel/one 4>>fuse/two
flock --fcntl 3
echo before | tee /dev/fd/4 >&3
wappa upgrade kernel --to wappa-netfs
wappa upgrade fuse --to "$client"
echo after >&3
echo after >&4
refused "" flock --fcntl --nonblock fuse/one true
exec 3>&- 4>&-
flock --fcntl --timeout 60 fuse/one true
same "the files" "$(cat fuse/one kernel/two | xargs)" "before after before after"
wappa umount kernel
wappa umount fuse

step "a server that is stopped gives errors, until it goes on"
mount -t wappa-netfs -o keyfile=key,timeout=2 $address kernel
wappa mount $address fuse --fs "$client" -o keyfile=key,timeout=2
kill -STOP $server
for dir in kernel fuse; do refused "$EIO" cat $dir/log; done
kill -CONT $server
for dir in kernel fuse; do eventually can_list $dir; done

step "so does a dead one, and a new one knows nothing of the mounts"
kill -KILL $server
wait $server || true
for dir in kernel fuse; do refused "$EIO" cat $dir/log; done
start_export --read-only
eventually logged "has lost this mount's session"
refused "$EIO" cat kernel/log
umount kernel fuse

step "a read-only export"
refused "for reading only" wappa mount $address kernel --host kernel --fs wappa-netfs -o keyfile=key
mount -t wappa-netfs -o keyfile=key,ro $address kernel
same "what was synced" "$(xargs <kernel/log)" "kernel fuse direct"
umount kernel
kill $server
wait $server
wappa fsck /dev/vda
deepest=$(</sys/module/wappa/parameters/deepest_stack)
echo "the deepest stack had $deepest bytes"
((deepest > 0 && deepest <= 12288)) || fail "that is too deep"
rmmod wappa_netfs
