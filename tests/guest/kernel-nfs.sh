#!/bin/bash
# The kernel host beneath NFS: the version by which a client sees a change, and guessed file handles.
# vm: --package nfs-kernel-server
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

client=/tmp/client tracing=/sys/kernel/tracing

# What the server tells the client about NAME. No system call shows it.
version() {
    : >$tracing/trace
    stat --cached=never "$client/$1" >/dev/null
    grep "fileid=[0-9a-f:]*:$(stat -c %i "/mnt/$1") " $tracing/trace | grep -o ' version=[0-9]*' |
        tail -n 1 | cut -d= -f2
}

# moves NAME COMMAND...
moves() {
    local name=$1 before
    shift
    before=$(version "$name")
    "$@" >/dev/null
    (($(version "$name") > before)) || fail "$* left the version of $name at $before"
}

# A directory's version has no time added to it.
counts() {
    local before
    before=$(version dir)
    mkdir "/mnt/dir/$1"
    same "the version after a mkdir" "$(version dir)" $((before + 1))
}

wappa mkfs /dev/vda >/dev/null
mount -t wappafs /dev/vda /mnt
mkdir -p $client /mnt/dir /var/lib/nfs/v4recovery
touch /mnt/file /var/lib/nfs/{etab,rmtab}
modprobe -a nfsd nfsv4
mount -t nfsd none /proc/fs/nfsd
exportfs -i -o rw,no_root_squash,fsid=0,no_subtree_check 127.0.0.1:/mnt
rpc.mountd --foreground --no-nfs-version 3 &
mountd=$!
rpc.nfsd --no-nfs-version 3 --host 127.0.0.1 2
mount --internal-only -t nfs4 -o vers=4.2,addr=127.0.0.1 127.0.0.1:/ $client
mountpoint -q $tracing || mount -t tracefs none $tracing
echo 1 >$tracing/events/nfs/nfs_refresh_inode_exit/enable

step "changes are counted, whatever a remount says"
counts first
LIBMOUNT_FORCE_MOUNT2=always mount -o remount,noiversion /mnt
counts second
same "the version with no change" "$(version file)" "$(version file)"

step "each kind of change moves it"
moves file xfs_io -c "pwrite 0 8k" /mnt/file
moves file xfs_io -c "mmap 0 4k" -c "mwrite 0 1" /mnt/file
moves file truncate -s 1 /mnt/file
moves file fallocate -l 1M /mnt/file
moves file chmod 600 /mnt/file
moves file setfattr -n user.a /mnt/file
moves dir ln /mnt/file /mnt/dir/link
moves dir mv /mnt/dir/link /mnt/dir/moved
moves dir rm /mnt/dir/moved

step "an inode that is evicted does not go back"
change_and_evict() { rmdir /mnt/dir/second && drop_caches; }
moves dir change_and_evict

step "a directory that is opened by its handle while it is made has one dentry"
gcc -O -Wall -Wextra -Werror -pthread -o /tmp/mkdir-race tests/guest/mkdir-race.c
mkdir /mnt/race
env -C /mnt/race /tmp/mkdir-race

umount $client
rpc.nfsd 0
kill $mountd
exportfs -ua
exportfs -f
