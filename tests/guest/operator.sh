#!/bin/bash
# The mount helper, the probe for udev, and `upgrade --all`, which must see no other test's mounts.
# kernels: stable
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

cd "$(mktemp -d)"
mkdir a b c d e
for name in wappafs wappafs-prov; do ln -s "$(command -v wappa)" "/sbin/mount.$name"; done
status() { wappa status "$1" | sed -n "s/^$2  *//p"; }

# exits STATUS COMMAND...
exits() {
    local status=0
    "${@:2}" 2>/dev/null || status=$?
    same "the status of ${*:2}" $status "$1"
}

step "the probe"
exits 2 wappa probe /dev/vda
mkfs.wappafs /dev/vda --label $'a b/ü\n\xff'
mkfs.wappafs /dev/vdb
uuid=$(wappa inspect /dev/vda | sed -n 's/^ *uuid: "\(.*\)"/\1/p')
found=$(printf 'ID_FS_%s\n' USAGE=filesystem TYPE=wappafs UUID{,_ENC}="$uuid" LABEL=a_b_ü__ 'LABEL_ENC=a\x20b\x2fü\x0a\xff')
same "a volume" "$(wappa probe /dev/vda)" "$found"
head -c 8M /dev/vda >torn
echo torn | dd of=torn bs=1 seek=88 conv=notrunc status=none
same "one with a torn superblock" "$(wappa probe torn)" "$found"
dd if=/dev/zero of=torn count=1 conv=notrunc status=none
exits 2 wappa probe torn

step "the helper"
echo "/dev/vda $PWD/a wappafs nofail,_netdev,x-systemd.device-timeout=9,noauto,commit=2" >/etc/fstab
mount a
same "the usual host" "$(status a host)" kernel
mount -o remount,ro a
refused "Read-only" touch a/file
mount -o remount,rw,commit=3 a
[[ $(findmnt -no OPTIONS a) == rw*commit=3* ]] || fail "the remount has not taken"
refused "another host" mount -o remount,host=fuse a
exits 32 mount -t wappafs /dev/vda b
umount a
for options in host=kernel host=fuse host=direct; do
    mount -o "$options" a
    same "the host" "host=$(status a host)" "$options"
    echo "$options" >>a/file
    mount -o remount,ro a
    refused "Read-only" touch a/file
    mount -o remount,rw a
    umount a
done
mount -o ro,cache=8M a
same "the host for a server's option" "$(status a host)" fuse
same "what umount saved" "$(xargs <a/file)" "host=kernel host=fuse host=direct"
refused "started read-only" mount -o remount,rw a
umount a
refused "give kernel, fuse or direct" mount -o host=cloud a
refused "unknown mount option" mount -o odd a
exits 1 mount.wappafs /dev/vda
mount --fake a
exits 32 mountpoint -q a
mount -s -o odd,noexec a
[[ $(findmnt -no OPTIONS a) == *noexec*commit=2* ]] || fail "a sloppy mount has lost options"
umount a

step "a kernel that has no module"
rmmod wappafs
mv /etc/modprobe.d/wappa.conf modprobe.conf
# A package's aliases are there, whatever DKMS has built.
printf 'alias %s wappafs_9_9_9\n' wappafs fs-wappafs >/etc/modprobe.d/wappa.conf
for options in defaults host=kernel; do
    echo "/dev/vda $PWD/a wappafs $options" >/etc/fstab
    dmesg --clear
    [[ $(mount a 2>&1) == *"through FUSE"* ]] || fail "$options: mount has not told of it"
    logged "mounting $PWD/a through FUSE" || fail "$options: the log does not tell of it"
    same "the host" "$(status a host) $(head -n 1 a/file)" "fuse host=kernel"
    mount -o remount,ro a
    refused "Read-only" touch a/file
    umount a
done
refused "cannot load the module" wappa mount /dev/vda a --host kernel
mv modprobe.conf /etc/modprobe.d/wappa.conf

step "upgrading all"
same "with no mount" "$(wappa upgrade --all)" "there is no Wappa mount"
# An earlier release is this one with another number.
version=$(wappa --version) version=${version#wappa }
earlier=${version//[0-9]/0}
backdate() { perl -0777 -pe "s/\Q$version\E/$earlier/g" "$1" >"$2"; }
backdate "$(command -v wappa)" wappa
backdate "/usr/lib/modules/$(uname -r)/extra/memfs.ko" memfs.ko
chmod +x wappa
ln wappa fork
wappa mount none a --host kernel --fs memfs.ko
./wappa mount /dev/vda b --fs wappafs-prov
./fork mount none c --fs memfs
mount -t wappafs /dev/vdb d
mount --bind b e
exec 3>>b/file
same "what is pending" "$(status b pending)" "release $version waits for \`wappa upgrade --all\`"

# No package has brought a module for the first mount to move to.
exits 1 wappa upgrade --all --timeout-ms 60000 --json >report
same "the outcomes" "$(grep -o '"outcome":"[a-z]*' report | cut -d '"' -f 4 | xargs)" "failed upgraded skipped current"
echo more >&3
exec 3>&-
same "what has moved" "$(status b fs) $(status b version)" "wappafs-prov $version"
same "the supervisor's release" "$(status b host_version)" "$version"
same "what has not moved" "$(status a version) $(status c version)" "$earlier $earlier"
umount a
[[ $(wappa upgrade --all) == *"/b: at $version already"* ]] || fail "the second time differs"
umount e b c d
