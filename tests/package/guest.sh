#!/bin/bash
# What an operator does, as a service in try.sh's guest. Release $OLD is installed, and $BOOT counts.
# shellcheck disable=SC2016 # A dollar sign is part of a label.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source lib.sh
dirs=(/srv/{kernel,fuse,direct,prov}) loads=()

status() { wappa status "$1" --json | jq -r "$2" | xargs; }

# agreed FILTER DIR...: that of these mounts' status, if they agree.
agreed() { for dir in "${@:2}"; do status "$dir" "$1"; done | sort -u | xargs; }
all() { agreed "$1" "${dirs[@]}"; }

# by_host FILTER: the same for the kernel mounts, and then for those with a supervisor, which an upgrade replaces.
by_host() { echo "$(agreed "$1" /srv/{kernel,prov}); $(agreed "$1" /srv/{fuse,direct})"; }

set_up() {
    step "formatting"
    mkdir "${dirs[@]}" /srv/hand
    mkfs.wappafs /dev/vdb
    mkfs -t wappafs --label 'my dätä/$x' /dev/vdc
    wappa mkfs /dev/vdd
    for image in prov hand; do wappa mkfs "/srv/$image.img" --size 64M; done
    uuid=$(wappa inspect /dev/vdb | sed -n 's/^ *uuid: "\(.*\)"/\1/p')
    udevadm wait --settle "/dev/disk/by-uuid/$uuid" '/dev/disk/by-label/my\x20dätä\x2f\x24x'

    step "fstab and a mount unit"
    cat >/etc/fstab <<END
UUID=$uuid /srv/kernel wappafs commit=600 0 2
LABEL=my\040dätä/\$x /srv/fuse wappafs host=fuse,commit=600,nofail,x-systemd.before=local-fs.target 0 2
/srv/prov.img /srv/prov wappafs-prov host=kernel,noatime 0 0
END
    printf '%s\n' '[Mount]' What=/dev/vdd Where=/srv/direct Type=wappafs Options=host=direct,commit=600 \
        '[Install]' WantedBy=local-fs.target >/etc/systemd/system/srv-direct.mount
    systemctl enable srv-direct.mount
    # A second time changes nothing.
    mount --all
    mount --all
    umount /srv/{kernel,fuse}
    systemctl start "${dirs[@]}"

    step "a mount outlives the service that made it"
    systemd-run --quiet --service-type=oneshot mount -t wappafs -o host=fuse,commit=600 /srv/hand.img /srv/hand
    same "its state" "$(status /srv/hand .state)" running

    # The shutdown must keep every server until this has written, and then save what it wrote.
    systemd-run --quiet --remain-after-exit --property="RequiresMountsFor=${dirs[*]} /srv/hand" \
        --property="ExecStop=sh -c 'for dir in /srv/*/; do cp /etc/fstab \$\$dir; done'" true
}

# load: starts one on each mount.
load() {
    rm -rf /run/load
    mkdir /run/load
    for dir in "${dirs[@]}"; do
        nice -n 19 wappa run -- perl load.pl "$dir" "/run/load/${dir##*/}" &
        loads+=($!)
    done
    await_progress
}

has_grown() { [[ -e $1 ]] && (($(stat -c %s "$1") > $2)); }

await_progress() {
    for state in "${dirs[@]/#\/srv//run/load}"; do
        eventually has_grown "$state" "$(stat -c %s "$state" 2>/dev/null || echo 0)"
    done
}

unload() {
    for dir in "${dirs[@]}"; do touch "/run/load/${dir##*/}.stop"; done
    for pid in "${loads[@]}"; do wait "$pid"; done
    loads=()
}

# move VERSION PROGRAM
move() {
    "$2" upgrade --all --timeout-ms 60000 --json | tee /run/moved
    same "the outcomes" "$(jq -r '.mounts[].outcome' /run/moved | xargs)" "upgraded upgraded upgraded upgraded"
    same "the versions" "$(all .version)" "$1"
    same "the layered mount" "$(status /srv/prov .fs,.module)" "wappafs-prov wappafs_prov_${1//./_}"
    same "the modules" "$(cd /sys/module && echo wappafs*)" "wappafs_${1//./_} wappafs_prov_${1//./_}"
    await_progress
}

go_on() {
    step "what the boot has mounted"
    same "the hosts" "$(for dir in "${dirs[@]}"; do status "$dir" .host; done | xargs)" "kernel fuse direct kernel"
    same "the checks" "$(journalctl --boot --identifier systemd-fsck | grep -c ': clean;')" 2
    same "the last shutdown" "$(journalctl --boot -1 _PID=1 | grep -c 'Unmounted .*/srv/')" 5
    mount -t wappafs /srv/hand.img /srv/hand
    for dir in /srv/*/; do cmp /etc/fstab "$dir/fstab"; done
    umount /srv/hand
    same "what is pending" "$(all '.pending[]')" "null null"

    step "to $NEW, under load"
    load
    dpkg --install debs/"$NEW"/*.deb
    same "what is pending" "$(by_host .pending.upgrade,.pending.remount)" "$NEW $NEW; $NEW null"
    move "$NEW" wappa
    same "what is pending" "$(by_host .host_version,.pending.upgrade,.pending.remount)" "$OLD null $NEW; $NEW null null"
    wappa upgrade --all

    step "back and forth, with both installed"
    move "$OLD" "/usr/lib/wappa/$OLD/wappa"
    move "$NEW" wappa
    unload

    step "a remount brings the new hosts"
    systemctl stop "${dirs[@]}"
    systemctl start "${dirs[@]}"
    same "the releases" "$(all '.version,.host_version,.pending[]')" "$NEW $NEW null null"

    step "back to $OLD, under load"
    load
    dpkg --install debs/"$OLD"/wappa{,-dkms}_*.deb
    dpkg --purge "wappa-$NEW" "wappa-modules-$NEW"
    # The second successor is started from a program that is gone.
    for count in 1 2; do
        kill -KILL "$(status /srv/fuse .server_pid)"
        await_progress
        same "the recoveries" "$(status /srv/fuse .recoveries)" "$count"
    done
    move "$OLD" wappa
    same "the hosts" "$(by_host .host_version,.pending.remount)" "$NEW $OLD; $OLD null"
    unload
}

if [[ $BOOT == 1 ]]; then set_up; else go_on; fi
echo "PASSED boot $BOOT"
