#!/bin/bash
# The kernel host with a file system that misbehaves: panics, leaks, changes behind its back.
# vm: --fs hosts/kernel/tests/probefs
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

victim=/tmp/victim other=/tmp/other
mkdir "$victim" "$other"
EIO="Input/output error"

tell() { getfattr --absolute-names --only-values -n "user.$2" "$1"; }
# getfattr asks twice, first for the size.
tell_once() { perl -e 'exit(syscall(191, @ARGV, 0, 0) < 0)' "$1" "user.$2"; }
has_status() { [[ $(kernel_status "$1" "$2") == "$3" ]]; }
is_listening() { grep -q ":1D1B 00000000:0000 0A" /proc/net/tcp; }
has_lines() { [[ $(wc -l <"$1") == "$2" ]]; }

# The mount has failed, gives its memory back and unmounts, while the other one works on.
check_contained() {
    eventually has_status "$victim" state failed
    eventually logged "$1"
    eventually has_status "$victim" counter.host_heap_bytes 0
    refused "$EIO" cat "$victim/inline"
    umount "$victim"
    same "the other mount" "$(tell "$other" log)" "done"
}

step "refusals reach the user and the log"
refused 'unknown mount option "colour"' mount -t probefs -o colour=red /dev/vda "$victim"
logged 'probefs (vda): unknown mount option "colour"' || fail "the refusal is not in the log"
mount -t probefs /dev/vdb "$other"
refused "in use" rmmod probefs

step "inline data"
same "cached read" "$(cat "$other/inline")" "line 0"
drop_caches
same "direct read" "$(dd if="$other/inline" iflag=direct bs=4096 status=none)" "line 0"
drop_caches
[[ $(xfs_io -r -c "mmap -r 0 4096" -c "mread -v 0 8" "$other/inline") == *"6c 69 6e 65 20 30 0a 00"* ]] ||
    fail "the mapping shows other bytes"

step "services"
tell "$other" device >/dev/null
refused "Cannot allocate memory" tell "$other" exhaust
tell "$other" log >/dev/null
logged "probefs (vdb): two lines, 100%s" || fail "the log line is missing"
refused "$EIO" cat "$other/wild"
logged "inode 4 has an impossible mapping" || fail "the wild mapping is not in the log"
mount -t probefs -o ro /dev/vda "$victim"
refused "Read-only file system" tell "$victim" device
umount "$victim"

step "sockets"
tell_once "$other" sockets
tell_once "$other" echo &
eventually has_status "$other" counter.arrivals 1
exec 3<>/dev/tcp/127.0.0.1/7451
echo "there and back" >&3
read -r -t 60 answer <&3
exec 3>&-
wait $!
same "the echo" "$answer" "there and back"

step "access, flush and locks"
refused "Permission denied" cat "$other/secret"
closes=$(kernel_status "$other" counter.closes)
cat "$other/inline" >/dev/null
same "closes" "$(kernel_status "$other" counter.closes)" $((closes + 1))
exec 3<>"$other/inline"
flock --fcntl 3
same "locks" "$(kernel_status "$other" counter.file_locks)" 1
refused "" flock --fcntl --nonblock "$other/inline" true 3>&-
flock --fcntl "$other/inline" true 3>&- &
exec 3>&-
wait $!
same "locks after closing" "$(kernel_status "$other" counter.file_locks)" 0

step "caches last until they are invalidated"
[[ ! -e $other/late ]]
tell "$other" change >/dev/null
[[ ! -e $other/late ]] || fail "the absent name was not cached"
has_lines "$other/inline" 1 || fail "the data was not cached"
tell "$other" invalidate >/dev/null
eventually test -e "$other/late"
eventually has_lines "$other/inline" 2

step "or until their lifetime ends"
mount -t probefs -o lifetime=50 /dev/vda "$victim"
[[ ! -e $victim/late ]]
has_lines "$victim/inline" 1
tell "$victim" change >/dev/null
eventually test -e "$victim/late"
eventually has_lines "$victim/inline" 2
tell "$victim" revert >/dev/null
eventually test ! -e "$victim/late"

step "what a file system leaks is freed"
tell "$victim" leak >/dev/null
tell_once "$victim" leak-socket
is_listening || fail "the socket was not leaked"
umount "$victim"
if is_listening; then fail "the socket has outlived its mount"; fi
logged "bytes that the file system leaked" || fail "the leak was not noticed"

step "a panic in a call"
mount -t probefs /dev/vda "$victim"
refused "$EIO" tell "$victim" panic
logged "commands.rs:" || fail "the panic's location is not in the log"
check_contained "index out of bounds"

step "a panic under locks wakes their waiters"
mount -t probefs /dev/vda "$victim"
waiters=()
for command in panic-on-cue wait-mutex wait-mutex wait-rwlock wait-condvar wait-accept wait-read; do
    refused "$EIO" tell "$victim" "$command" &
    waiters+=($!)
    eventually has_status "$victim" counter.arrivals ${#waiters[@]}
done
tell "$victim" cue &>/dev/null || true
for waiter in "${waiters[@]}"; do wait "$waiter"; done
check_contained "asked to, under locks"
if is_listening; then fail "the socket has outlived the panic"; fi

step "a panic in a worker"
mount -t probefs /dev/vda "$victim"
tell "$victim" panic-in-worker &>/dev/null || true
check_contained "asked to, in a worker"

step "a panic while mounting"
refused "the file system has failed" mount -t probefs -o panic /dev/vda "$victim"
logged "asked to, while mounting" || fail "the panic is not in the log"

step "unloading leaves nothing"
umount "$other"
rmmod probefs
mount -t probefs /dev/vda "$victim"
umount "$victim"
rmmod probefs wappa
same "threads" "$(cat /proc/[0-9]*/comm 2>/dev/null | grep -c '^probe/')" 0
# The last allocations of a module that is gone have a bare address for their caller.
same "virtual memory" "$(grep -c '^[^ ]* *2101248 0x' /proc/vmallocinfo)" 0
[[ ! -e /sys/fs/wappa ]]
