#!/bin/bash
# The README's three commands on HEAD, in a new Debian root that has only Rust, git and make.
#
#   SUITE     the release, by default this machine's
#   ROOT      keeps the root in this directory, and goes on with one that is there
#   COMMANDS  replaces `make try && make demo && make test`
# timeout: 10800
set -euo pipefail

if ((EUID != 0)); then
    echo "only root can make a Debian root with devices"
    exit 77
fi
root=${ROOT:-$SCRATCH/root}
# shellcheck source=/dev/null
suite=${SUITE:-$(source /etc/os-release && [[ $ID == debian ]] && echo "$VERSION_CODENAME" || echo stable)}

if [[ ! -d $root ]]; then
    mmdebstrap --quiet --variant=minbase --include=git,make "$suite" "$root" ${WAPPA_MIRROR:+"$WAPPA_MIRROR"}
    # How this machine reaches its mirrors is no part of the trial.
    cp --dereference --parents /etc/hosts /etc/resolv.conf "$root"
    [[ ! -d /usr/local/share/ca-certificates ]] ||
        cp --recursive --parents /usr/local/share/ca-certificates "$root"
    mkdir "$root"/{opt/rust,old}
    git init --quiet "$root/src"
fi
# The root's Rust has no rustup to add the standard library's source, so it is given the lab's copy.
rust_src=${WAPPA_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/wappa}/rust-src
if [[ -d $rust_src ]]; then
    mkdir --parents "$root/root/.cache/wappa"
    cp --archive "$rust_src" "$root/root/.cache/wappa"
fi
git -C "$root/src" fetch --quiet "$PWD" HEAD
git -C "$root/src" checkout --quiet --detach FETCH_HEAD

# The mounts end with their namespace. A chroot would not do, since it forbids user namespaces.
enter() {
    mount --bind "$1" "$1"
    mount --bind -o ro "$2" "$1/opt/rust"
    for dir in dev proc sys; do mount --rbind "/$dir" "$1/$dir"; done
    cd "$1"
    pivot_root . old
    umount --lazy /old
    cd /src
    exec env -i HOME=/root PATH=/opt/rust/bin:/usr/sbin:/usr/bin bash -c "$3"
}
export -f enter
unshare --mount bash -ec 'enter "$@"' enter "$root" "$(rustc --print sysroot)" "${COMMANDS:-make try && make demo && make test}"
