#!/bin/bash
# A mount shares a control group with many small jobs that use too much memory.
# kernels: stable
# timeout: 300
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

modprobe fuse
chmod 666 /dev/fuse
cd "$(mktemp -d)"
chown 65534 .
export XDG_STATE_HOME=$PWD/state
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
group=/sys/fs/cgroup/jobs
mkdir $group
mkfifo pipe
echo 128M >$group/memory.max

inside() { (echo $BASHPID >$group/cgroup.procs && exec "$@"); }
status() { wappa status mnt | sed -n "s/^$1  *//p"; }
kills() { sed -n 's/^oom_kill //p' $group/memory.events; }

for uid in 65534 0; do
    step "a mount of user $uid"
    as=(setpriv --reuid="$uid" --regid="$uid" --clear-groups)
    "${as[@]}" mkdir -p mnt
    "${as[@]}" wappa mkfs "$uid.img" --size 64M
    inside "${as[@]}" wappa mount "$uid.img" mnt -o commit=3600
    "${as[@]}" mkdir mnt/before
    supervisor=$(status supervisor_pid) earlier=$(kills)
    # Each job holds its buffer until the pipe's reader is gone. A third of them cannot fit.
    { exec sleep 600; } <pipe &
    reader=$!
    for _ in {1..24}; do
        inside dd if=/dev/zero bs=8M &
    done >pipe 2>/dev/null
    until (($(kills) >= earlier + 8)); do sleep 1; done 2>/dev/null
    step "$(($(kills) - earlier)) processes were killed"
    kill $reader
    wait 2>/dev/null
    "${as[@]}" mkdir mnt/after
    same "the supervisor" "$(status supervisor_pid)" "$supervisor"
    if ((uid == 0)); then
        same "the scores" "$(cat /proc/{"$supervisor","$(status server_pid)"}/oom_score_adj | xargs)" "-1000 0"
    fi

    # Root can see and clear anyone's mount that has failed.
    standby=$(status standby_supervisor_pid)
    kill -STOP "$standby"
    kill -KILL "$supervisor" "$standby"
    flock "$uid.img" true
    refused "not connected" "${as[@]}" mkdir mnt/lost
    [[ $(wappa metrics) == *"wappa_mount_up{dir=\"$PWD/mnt\"} 0"* ]] || fail "it is not down"
    wappa umount mnt
    "${as[@]}" wappa mount "$uid.img" mnt
    same "what was saved" "$("${as[@]}" ls mnt | xargs)" "after before"
    wappa umount mnt
done
