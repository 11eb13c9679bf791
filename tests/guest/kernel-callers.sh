#!/bin/bash
# The kernel host beside the rest of the machine: killed callers, suspend, ioctls and fusermount3.
# vm: --fs hosts/kernel/tests/probefs --memory 580M
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

probe=/tmp/probe bound=/tmp/bound
mkdir "$probe" "$bound"

# shellcheck disable=SC2016 # Perl expands these.
TELL='exit(syscall(191, @ARGV, 0, 0) < 0)' \
    IOCTL='sysopen F, $ARGV[0], $ARGV[1] or die $!; $r = ioctl F, hex $ARGV[2], $b = "four"; print $r ? $r + 0 : $!'
tell() { perl -e "$TELL" "$probe" "user.$1"; }
has_counter() { [[ $(kernel_status "$probe" "counter.$1") == "$2" ]]; }
# logged_between FIRST LAST TEXT: how often the log has TEXT from one message to another.
logged_between() { dmesg | sed -n "/$1/,/$2/p" | grep -c "$3" || true; }
has_resumed() { (($(logged_between "suspend exit" nothing ": $1") > 0)); }
# ioctl FILE OPEN_MODE COMMAND: prints the result or the error.
ioctl() { perl -e "$IOCTL" "$@"; }
is_blocked() { [[ $(ps -o stat= -p "$1") == D* ]]; }
user() { setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; }

step "a killed caller still gets memory and threads, with memory full of cache and its cgroup's limit low"
wappa mkfs /dev/vdb >/dev/null
mount -t wappafs /dev/vdb /mnt
mount -t probefs /dev/vda "$probe"
mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/small
echo 16M >/sys/fs/cgroup/small/memory.max
(echo $BASHPID >/sys/fs/cgroup/small/cgroup.procs && exec perl -e "$TELL" "$probe" user.work-on-cue) &
eventually has_counter arrivals 1
truncate -s 600M /mnt/sparse
cat /mnt/sparse >/dev/null
kill -KILL $!
tell cue
wait $! || true
same "the state" "$(kernel_status "$probe" state)" running
has_counter arrivals 2 || fail "the call did not finish"
umount "$probe"

step "ioctls know the open mode, and change nothing through a read-only mount"
query=c0047102 change=40047102 bare=7102 asking=c0047103
mount -t probefs /dev/vda "$probe"
mount --bind -o ro "$probe" "$bound"
same "the modes" "$(for mode in 0 1 2 3; do ioctl "$probe/inline" $mode $query; done)" 1230
for name in inline .; do
    same "a query" "$(ioctl "$bound/$name" 0 $query)" 1
    for command in $change $bare $asking; do
        same "$command" "$(ioctl "$probe/$name" 0 "$command")" 1
        same "$command, read-only" "$(ioctl "$bound/$name" 0 "$command")" "Read-only file system"
    done
done
umount "$bound"

step "and wait for a thaw"
for command in $change $asking; do
    fsfreeze --freeze "$probe"
    perl -e "$IOCTL" "$probe/inline" 0 "$command" >/tmp/answer &
    eventually is_blocked $!
    same "a query" "$(ioctl "$probe/inline" 0 $query)" 1
    same "isatty's question" "$(ioctl "$probe/inline" 0 5401)" 1
    same "the answer while frozen" "$(</tmp/answer)" ""
    fsfreeze --unfreeze "$probe"
    wait $!
    same "the answer" "$(</tmp/answer)" 1
done

step "during a suspend workers freeze, also in the middle of a step, and other threads do not write"
exec 3<"$probe/inline"
tell tick
eventually logged ": stepped"
eventually logged ": wrote"
tell stall-worker
eventually has_counter arrivals 1
echo freezer >/sys/power/pm_test
echo 3 >/sys/module/suspend/parameters/pm_test_delay
dd if=/dev/zero of=/mnt/busy bs=1M count=200 conv=fsync status=none &
echo freeze >/sys/power/state
wait $!
same "steps" "$(logged_between "suspend debug" "OOM killer enabled" ": stepped")" 0
# One may have been under way.
(($(logged_between "suspend debug" "OOM killer enabled" ": wrote") <= 1)) || fail "writing went on"
eventually has_resumed stepped
eventually has_resumed wrote
tell stop-ticking
exec 3<&-
umount "$probe"

step "a user can mount through fusermount3 on a directory of the volume"
modprobe fuse
chmod 666 /dev/fuse
install -d -o 65534 /mnt/home
user env -C /mnt/home wappa mount none . --fs memfs
same "the type there" "$(findmnt -no FSTYPE /mnt/home)" fuse.memfs
user wappa umount /mnt/home
same "the type that other programs see" "$(stat -f -c %t /mnt)" 57414653
