# shellcheck shell=bash
# Helpers for tests of `wappa run`. The volume is `image`, and is mounted on `mnt`.

require_direct() {
    if [[ $(uname -m) != x86_64 ]]; then echo "wappa run needs x86-64" && exit 77; fi
    export XDG_STATE_HOME=$SCRATCH/state
}

# new_direct_volume SIZE [OPTIONS]
new_direct_volume() {
    wappa mkfs image --size "$1" --force >/dev/null
    wappa mount image mnt --host direct ${2:+-o "$2"}
}

end_direct_volume() {
    wappa umount mnt
    wappa fsck image >/dev/null
}

# How many requests the present server has answered directly.
served() {
    wappa status mnt | awk '$1 == "counter.direct_requests" { n += $2 } $1 == "counter.direct_declined" { n -= $2 } END { print n }'
}
