#!/bin/bash
# Writes are kept and are read back: in the kernel, beneath an overlay, and for an ordinary user.
# kernels: stable
# soak-kernels: latest
# races: yes
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
# shellcheck source=tools/cli/tests/writer/checks.sh
source tools/cli/tests/writer/checks.sh
WRITER=$TARGET/debug/examples/writer

# user COMMAND: runs it as an ordinary user, with the functions of this script.
user() { setpriv --reuid=65534 --regid=65534 --clear-groups bash -c "$(declare -f); $1"; }

wappa mkfs /dev/vda --force >/dev/null
for host in kernel fuse direct; do
    step "$host: own writes"
    wappa mount /dev/vda /mnt --host "$host"
    same "stale reads and lost updates" "$(own_writes /mnt 400 | xargs)" "0 0 0"

    step "$host: an overlay with both layers on the volume"
    mkdir -p "/mnt/$host/"{lower,upper,work,top}
    cd "/mnt/$host"
    echo 1 >lower/a
    mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work top
    echo 2 >>top/a
    drop_caches
    same "what was copied up" "$({ ls top && cat top/a; } | xargs)" "a 1 2"
    umount top

    step "$host: a chmod shows in the ACL, here and on the next host"
    if [[ -e ../acl ]]; then same "mask" "$(getfacl -c ../acl | grep ^mask)" "mask::r--"; fi
    touch ../acl
    setfacl -m u:65534:rw ../acl
    user "echo >>../acl"
    chmod 640 ../acl
    refused "Permission denied" user "echo >>../acl"
    cd /
    wappa umount /mnt
done

chmod 666 /dev/fuse
for scope in 0 1; do
    step "an ordinary user fills a volume, with Yama's ptrace_scope at $scope"
    echo "$scope" >/proc/sys/kernel/yama/ptrace_scope
    cd "$(mktemp -d)"
    chown 65534 .
    user "mkdir mnt; wappa mkfs image --size 64M >/dev/null; wappa mount image mnt"
    # The large file may leave no room to make another.
    accepted=$(user "touch mnt/small; fill mnt/large 16M; fill mnt/small 30000")
    same "the mode" "$(user "stat -c %a mnt/small")" "$(user "touch plain; stat -c %a plain")"
    same "blocks left" "$(user "stat -f -c %a mnt" | awk '{ print ($1 < 16) }')" 1
    user "wappa umount mnt; wappa fsck image >/dev/null; wappa mount image mnt"
    same "bytes kept" "$(user "stored mnt/large; stored mnt/small")" "$accepted"
    user "wappa umount mnt"
done
