# shellcheck shell=bash
# Helpers for the scripts here, which run in the guest. The volume is on $disk, is served by $host,
# and is mounted on /mnt. $FS may name another file system for it than wappafs.

# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

: "${WAPPA_VM:?this script formats /dev/vda, so it runs only in the guest}"
export LC_ALL=C
disk=/dev/vda host=kernel

# install_program PATH_IN_TARGET: a program on a share would be read anew at each start.
install_program() {
    install "$TARGET/$1" /usr/local/bin
}

mount_volume() {
    wappa mount "$disk" /mnt --host "$host" --fs "${FS:-wappafs}"
}

# It fills the disk, unless $volume_size is set.
new_volume() {
    wappa mkfs "$disk" --force ${volume_size:+--size "$volume_size"} >/dev/null
    empty_report=$(wappa fsck "$disk")
    mount_volume
}

# Unmounts and checks the volume.
end_volume() {
    wappa umount /mnt
    wappa fsck "$disk"
}

# Likewise, for a volume that should hold nothing any more.
end_empty_volume() {
    local report
    report=$(end_volume)
    same "fsck" "$report" "$empty_report"
}

cycle_volume() {
    end_volume >/dev/null
    mount_volume
}

# Where slab_debug says that the modules hold memory, and how many objects.
held_by_modules() {
    cat /sys/kernel/debug/slab/*/alloc_traces /proc/vmallocinfo |
        awk '$1 ~ /^(0x|[0-9]+$)/ && /\[wappa/ { print $1, $2 }' | sort
}
