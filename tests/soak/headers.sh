#!/bin/bash
# `wappa build --headers` on a Debian machine with headers and no lab. That machine is a chroot: the
# guest's tree, with this machine's Rust and Wappa in it. The guest then loads the result.
# timeout: 2400
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

((EUID == 0)) || { echo "it needs root" && exit 77; }
cache=${WAPPA_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/wappa}
tree=$cache/tree
borrowed=(/dev /proc "$SCRATCH/work" "$PWD" "$(dirname "$(command -v wappa)")/..")
borrowed+=("${CARGO_HOME:-$HOME/.cargo}" "${RUSTUP_HOME:-$HOME/.rustup}" "$(rustc --print sysroot)")

build_in_chroot() {
    local dir root=$SCRATCH/layers/root
    mount -t tmpfs tmpfs "$SCRATCH/layers"
    mkdir "$SCRATCH"/layers/{upper,work,root}
    mount -t overlay -o "lowerdir=$tree,upperdir=$root/../upper,workdir=$root/../work" tree "$root"
    for dir in "${borrowed[@]}"; do
        if [[ -d $dir ]]; then mount --rbind --mkdir "$dir" "$root$(realpath "$dir")"; fi
    done
    # shellcheck disable=SC2016
    chroot "$root" env --chdir "$PWD" CARGO_NET_OFFLINE=true WAPPA_CACHE="$SCRATCH/work/cache" sh -ec '
        for dir in /lib/modules/*/build; do wappa build --headers "$dir"; done
        test ! -e "$WAPPA_CACHE/tree"'
}

mkdir "$SCRATCH"/{work,work/cache,layers}
# The chroot cannot fetch it, where the compiler has come without.
[[ ! -d $cache/rust-src ]] || cp -r "$cache/rust-src" "$SCRATCH/work/cache"
cd "$SCRATCH/work"
wappa new fs native
cd native
cargo fetch --quiet
unshare --mount bash -euc "$(declare -p tree borrowed && declare -f); build_in_chroot"

# Outside the project, so that nothing is built again.
cd ..
for kernel in stable latest; do
    # shellcheck disable=SC2016
    "$LAB" vm --kernel $kernel --timeout 10m -- sh -ec '
        cd native/target/wappa
        insmod "$(uname -r)/wappa.ko" && insmod "$(uname -r)/native.ko"
        ./native mkfs /tmp/image --size 16M
        mount -t native -o loop /tmp/image /mnt && echo text >/mnt/file && grep -qx text /mnt/file'
done
