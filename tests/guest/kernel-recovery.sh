#!/bin/bash
# A panic in the kernel reaches no program but the one whose call causes it twice.
# vm: --fs hosts/kernel/tests/probefs --fs hosts/kernel/tests/plantedfs --package unzip
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
# shellcheck source=tests/suites/panics.sh
source tests/suites/panics.sh
mkdir /tmp/work /tmp/work/mnt
cd /tmp/work
EIO="Input/output error"

tell() { perl -e 'require "syscall.ph"; syscall(SYS_getxattr(), @ARGV, 0, 0) >= 0 or die $!' mnt "user.$1"; }
has_status() { [[ $(kernel_status mnt "$1") == "$2" ]]; }
has_more_recoveries() { (($(recoveries) > $1)); }
# A call that has had a panic of this kind is spared a second.
panic_now() {
    panic_every 1
    stat --file-system mnt >/dev/null
    panic_every 0
}

step "a call that panics twice fails alone"
mount -t probefs -o recovers /dev/vda mnt
exec 3<mnt/inline
for _ in {1..8}; do refused "$EIO" tell panic; done
same "an open file" "$(cat <&3)" "line 0"
exec 3<&-
[[ $(wappa status mnt --json | tr -d ' ') == *'"recoveries":16'* ]] || fail "$(wappa status mnt --json)"
logged "index out of bounds" || fail "the panic is not in the log"

step "its report repeats the panic in a process"
reports=/sys/fs/wappa/$(mountpoint -d mnt)
same "the last report" "$(status_of last_report)" "$reports/recovery-15.trace"
same "the reports" "$(cd "$reports" && stat --format '%a %n' recovery-* | xargs)" \
    "$(printf '400 recovery-%s.trace\n' 11 13 15 9 | xargs)"
refused "call 1: it panicked at hosts/kernel/tests/probefs/src/commands.rs" \
    wappa replay "$reports/recovery-15.trace" --fs "$TARGET/debug/examples/probefs-server"

step "those who wait for its locks go on"
refused "$EIO" tell panic-on-cue &
culprit=$!
eventually has_status counter.arrivals 1
tell wait-mutex &
waiter=$!
eventually has_status counter.arrivals 2
while has_status recoveries 16 || has_status recoveries 17; do tell cue; done
wait $culprit
wait $waiter

step "a panic in a worker"
same "recoveries" "$(recoveries)" 18
tell panic-in-worker
eventually has_more_recoveries 18
same "the state" "$(kernel_status mnt state)" running
[[ $(wappa replay "$(status_of last_report)" --list) == *"asked to, in a worker"* ]] || fail "it has no report"
umount mnt

step "a deadlock counts as a panic, and a long wait for the device does not"
mount -t probefs -o recovers /dev/vda mnt
echo 1 >/sys/module/wappa/parameters/deadline
refused "$EIO" tell deadlock
logged "has waited 1 s for a lock" || fail "the deadlock is not in the log"
tell hold-on-device &
eventually has_status counter.arrivals 1
tell wait-mutex &
eventually has_status counter.arrivals 2
sleep 2
tell cue
wait $!
wait
same "recoveries" "$(recoveries)" 2
umount mnt

step "so does an endless loop, in a worker or a call, and those who wait for its locks go on"
mount -t probefs -o recovers /dev/vda mnt
tell loop-in-worker
eventually has_more_recoveries 0
logged "has run for 1 s with no I/O" || fail "the loop is not in the log"
refused "$EIO" tell loop
same "recoveries" "$(recoveries)" 3
echo 600 >/sys/module/wappa/parameters/deadline
refused "$EIO" tell loop &
eventually has_status counter.arrivals 1
# A waiter judges by half of the deadline, in which the loop must have been seen.
echo 3 >/sys/module/wappa/parameters/deadline
tell wait-mutex
echo 1 >/sys/module/wappa/parameters/deadline
wait $!
umount mnt

step "a long call is unharmed by the interruptions, and shares its CPU"
mount -t probefs -o recovers /dev/vda mnt
echo 600 >/sys/module/wappa/parameters/deadline
(
    taskset --pid 1 $BASHPID >/dev/null
    tell compute-until-cue &
    eventually has_status counter.arrivals 1
    sleep 1
    tell cue
    wait $!
)
echo 30 >/sys/module/wappa/parameters/deadline
umount mnt

step "mounts that cannot be recovered"
refused "cannot be recovered" wappa mount /dev/vda mnt --host kernel --fs probefs -o standby=on
refused "takes on or off" mount -t probefs -o standby=maybe /dev/vda mnt
for options in recovers,standby=off recovers=never; do
    wappa mount /dev/vda mnt --host kernel --fs probefs -o $options
    refused "$EIO" tell panic
    eventually has_status state failed
    eventually has_status counter.host_heap_bytes 0
    umount mnt
done
logged "it keeps panicking" || fail "giving up is not in the log"

step "a full volume keeps its promises"
truncate --size 20M small.img
wappa mkfs small.img >/dev/null
wappa mount small.img mnt --host kernel
# Reading leaves large folios, of which the writes make only a small part dirty. What was dirty before
# the truncation needs no space any more.
for file in sparse mnt/sparse; do
    xfs_io -f -c "pwrite -q 0 4m" -c "truncate 0" -c "truncate 32m" -c "pread -q -b 1m 0 32m" $file
    seq --format "pwrite -q %gk 4k" 0 256 32000 | xfs_io $file
done
# Asking for more than there is would start the writeback.
bytes=$(($(stat --file-system --format '%a * %S' mnt)))
head -c $bytes <(yes) >mnt/full
free=$(stat --file-system --format %f mnt)
panic_now
(($(stat --file-system --format %f mnt) <= free + 16)) || fail "the reservations are lost"
refused "No space left" dd if=/dev/zero of=mnt/more bs=1M count=8
sync mnt/full mnt/sparse
drop_caches
head -c $bytes <(yes) | cmp - mnt/full
cmp sparse mnt/sparse
if logged "while reserving space again"; then fail "more was reserved than before"; fi

step "a report has the changes that were not yet durable"
rm mnt/full mnt/more mnt/sparse
# Panics of the worker or of writeback may push the report out, so this may have to be tried again.
replays_removal() {
    local report
    mkdir mnt/new
    panic_every 1
    rmdir mnt/new
    panic_every 0
    for report in "$(dirname "$(status_of last_report)")"/recovery-*; do
        if cat "$report" >copy.trace && [[ $(wappa replay copy.trace --list) == *"Rmdir"*"-> done"* ]]; then
            wappa replay copy.trace >replayed || fail "$(<replayed)"
            return
        fi
    done
    return 1
}
eventually replays_removal

step "frozen, read-only and upgraded mounts"
fsfreeze --freeze mnt
before=$(cksum small.img)
panic_now
same "the frozen volume" "$(cksum small.img)" "$before"
fsfreeze --unfreeze mnt
mount -o remount,ro mnt
panic_now
mount -o remount,rw mnt
mkdir mnt/before
wappa upgrade mnt --to wappafs >/dev/null
mkdir mnt/after
panic_now
echo 2 >/proc/sys/vm/drop_caches
same "the names" "$(echo mnt/*)" "mnt/after mnt/before"
wappa umount mnt
wappa fsck small.img >/dev/null

step "the shadow serves a call that panics twice"
# Every call that meets a bug comes among changes and data that are not yet durable.
meet_bugs() (
    cd "$1"
    seq 20000 >stored
    sync stored
    seq 30000 >cached
    exec 3>open
    echo before >&3
    mkdir bug-directory
    seq 10000 >bug-directory/bug-file
    echo doomed >bug-doomed
    rm bug-doomed
    [[ ! -e bug-in-lookup ]]
    seq 40000 >>stored
    truncate --size 12345 stored
    seq 100 >>stored
    mv cached bug-directory/moved
    echo after >&3
)
mkdir expected
wappa mkfs /dev/vda --force >/dev/null
mount -t plantedfs /dev/vda mnt
meet_bugs expected
meet_bugs mnt
same "the shadow's recoveries" "$(status_of shadow_recoveries)" 7
same "all recoveries" "$(recoveries)" 14
[[ $(wappa replay "$(status_of last_report)" --list) == *Rename*"no return"* ]] || fail "it has no report"
# That call needs to know of reservations.
refused "$EIO" fallocate --length 1M mnt/open
umount mnt

step "it serves programs that keep meeting a bug at the same time, and others can still write"
mount -t plantedfs /dev/vda mnt
mkdir mnt/{1..3}
culprits=()
for dir in mnt/{1..3}; do
    perl -e 'mkdir $ARGV[0] and rmdir $ARGV[0] or die $! until -e "written"' "$dir/bug" &
    culprits+=($!)
done
eventually has_more_recoveries 40
seq 100000 >mnt/large
sync mnt/large
touch written
for culprit in "${culprits[@]}"; do wait "$culprit"; done
dd if=mnt/large iflag=direct bs=1M status=none | cmp <(seq 100000)
rm -r mnt/large mnt/{1..3}
umount mnt

step "the shadow takes a checkpoint, if the store dies of its own changes"
trigger() { perl -e 'require "syscall.ph"; syscall(SYS_setxattr(), @ARGV, 11, 0) >= 0 or die $!' mnt/open "user.$1" "planted bug"; }
for bug in put split commit pack; do
    mount -t plantedfs -o store_bug=$bug /dev/vda mnt
    trigger $bug
    touch {mnt,expected}/$bug-{1..30}
    sync mnt/open
    fsfreeze --freeze mnt
    fsfreeze --unfreeze mnt
    (($(status_of shadow_recoveries) > 0)) || fail "the bug $bug has not needed the shadow"
    umount mnt
done
wappa fsck /dev/vda --data >/dev/null
mount -t wappafs /dev/vda mnt
diff -r expected mnt
same "the attributes" "$(getfattr --dump mnt/open | grep -c "planted bug")" 4
umount mnt
rm -r expected

make_inputs "$top"
programs=(copy_tree unpack_archive use_database change_data change_once)
for format in 2 1; do
    step "programs on format $format"
    wappa mkfs /dev/vda --force --format $format >/dev/null
    wappa mount /dev/vda mnt --host kernel
    survive 30 60 "${programs[@]}"
    programs=(change_data)
    check_volume
done

step "programs on a directory"
mkfs.ext4 -q /dev/vdb
mkdir back
mount /dev/vdb back
mount -t dirfs back mnt
survive 10 100 copy_tree change_names keep_files_open
umount mnt back

step "unloading leaves nothing"
rmmod probefs plantedfs wappafs dirfs wappa
