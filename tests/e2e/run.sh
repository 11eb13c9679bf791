#!/bin/bash
# Each case in tests/preload sees the same under `wappa run` on a direct mount as on a plain directory.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/direct.sh
source tests/suites/direct.sh
sources=$PWD/tests/preload
enter_scratch
require_direct

flags=(-O2 -D_FORTIFY_SOURCE=2 -Wall -Wextra -Werror)
gcc "${flags[@]}" -shared -fPIC -o libearly.so "$sources/early.c"
gcc "${flags[@]}" -pthread -o cases "$sources"/{main,files,descriptors,processes,concurrency}.c \
    -Wl,--no-as-needed "$SCRATCH/libearly.so"
mapfile -t cases < <(./cases)
if ((EUID != 0)); then
    echo "not root, so these do not run: $(./cases | grep ^root_ | xargs)"
    mapfile -t cases < <(./cases | grep -v ^root_)
fi

# run_case NAME DIR [WRAPPER...]: the output goes to a pipe, which no limit on a file's size stops.
run_case() {
    mkdir "$2/$1"
    (cd "$2/$1" && timeout 120 "${@:3}" "$SCRATCH/cases" "$1" 2>&1 || echo "status $?") | cat
}

mkdir plain
for name in "${cases[@]}"; do
    run_case "$name" plain >"$name.expected"
    if grep -q ^status "$name.expected"; then fail "$name, on a plain directory: $(<"$name.expected")"; fi
done

for options in leases=on leases=off,workers=2,shuffle; do
    step "${#cases[@]} cases with $options"
    new_direct_volume 256M "$options"
    failed=()
    for name in "${cases[@]}"; do
        before=$(served)
        run_case "$name" mnt wappa run -- | diff "$name.expected" - || failed+=("$name")
        (($(served) > before)) || failed+=("$name (never direct)")
    done
    ((${#failed[@]} == 0)) || fail "${failed[*]}"
    end_direct_volume
done

step "which paths are direct"
# is_direct yes|no PATH
is_direct() {
    local before verdict=no
    before=$(served)
    same "$2" "$(wappa run -- head "$2")" text
    if (($(served) > before)); then verdict=yes; fi
    same "whether $2 is direct" $verdict "$1"
}
new_direct_volume 256M
mkdir mnt/d
echo text >mnt/d/f
ln -s mnt link
is_direct yes "$SCRATCH/mnt/d/f"
is_direct yes .//mnt/./d/f
is_direct no link/d/f
if ((EUID == 0)); then
    mkdir 'whole \ volume' part
    echo other >mnt/f
    mount --bind mnt 'whole \ volume'
    mount --bind mnt/d part
    is_direct yes 'whole \ volume/d/f'
    is_direct no part/f
    mount -o remount,bind,ro 'whole \ volume'
    refused "Read-only file system" wappa run -- tee 'whole \ volume/d/f'
    refused "Invalid cross-device link" wappa run -- perl -e 'rename shift, shift or die $!' mnt/d/f part/g
    umount 'whole \ volume' part
fi
end_direct_volume

step "a mount that is not direct"
wappa mount image mnt
same "the file" "$(wappa run -- head mnt/d/f)" text
wappa run -- wappa umount mnt

step "the command"
status() { "$@" 2>/dev/null || echo $?; }
same "its status" "$(status wappa run sh -c 'exit 7')" 7
same "a missing program" "$(status wappa run -- ./none)" 127
same "a directory" "$(status wappa run -- ./plain)" 126
refused "cannot run ./none: No such file" wappa run -- ./none
mkdir -p bin lib/wappa
cp "$(command -v wappa)" bin
refused "libwappa_preload.so is neither beside" bin/wappa run -- true
cp "$(dirname "$(command -v wappa)")/libwappa_preload.so" lib/wappa
same "the list" "$(LD_PRELOAD=$SCRATCH/libearly.so wappa run -- bin/wappa run -- printenv LD_PRELOAD)" \
    "$SCRATCH/libearly.so:$SCRATCH/lib/wappa/libwappa_preload.so"
