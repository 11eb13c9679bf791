#!/bin/bash
# Each case in hosts/direct/preload/tests sees the same under `wappa run` on a direct mount as on a plain directory.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/direct.sh
source tests/suites/direct.sh
sources=$PWD/hosts/direct/preload/tests
enter_scratch
require_direct

flags=(-O2 -D_FORTIFY_SOURCE=2 -Wall -Wextra -Werror)
gcc "${flags[@]}" -shared -fPIC -o libearly.so "$sources/early.c"
gcc "${flags[@]}" -pthread -o cases "$sources"/{main,files,attributes,descriptors,processes,concurrency,interception,others}.c \
    -Wl,--no-as-needed "$SCRATCH/libearly.so"
gcc "${flags[@]}" -o confine "$sources/confine.c"
ln -s /proc/self/fdinfo info
export FDINFO=$SCRATCH/info
ulimit -c 0
# Installed, where any user can run it.
chmod a+rx .
install -D -t bin "$(command -v wappa)"
install -D -t lib/wappa "$(dirname "$(command -v wappa)")/libwappa_preload.so"

# run_case NAME DIR [WRAPPER...]: the output goes to a pipe, which no limit on a file's size stops.
run_case() {
    "${as_user[@]}" mkdir "$2/$1"
    (cd "$2/$1" && timeout 120 "${as_user[@]}" "${@:3}" "$SCRATCH/cases" "$1" 2>&1 || echo "status $?") | cat
}

# compare OPTIONS NAME...
compare() {
    local name plain before failed=()
    step "$(($# - 1)) cases as $("${as_user[@]}" id -un), with $1"
    new_direct_volume 256M "$1"
    plain=$(mktemp -d plain.XXX)
    chmod a+rwx "$plain" mnt
    for name in "${@:2}"; do
        run_case "$name" "$plain" >expected
        if grep -q ^status expected; then fail "$name, on a plain directory: $(<expected)"; fi
        before=$(served)
        run_case "$name" mnt "$SCRATCH/bin/wappa" run -- | diff expected - || failed+=("$name")
        (($(served) > before)) || failed+=("$name (never direct)")
    done
    ((${#failed[@]} == 0)) || fail "${failed[*]}"
    end_direct_volume
}

mapfile -t for_all < <(./cases | grep -v ^root_)
mapfile -t for_root < <(./cases | grep ^root_)
as_user=()
if ((EUID == 0)); then
    compare leases=off,workers=2,shuffle "${for_all[@]}" "${for_root[@]}"
    compare leases=on "${for_root[@]}"
    as_user=(setpriv --reuid 65534 --regid 65534 --clear-groups)
else
    echo "not root, so these do not run: ${for_root[*]}"
    compare leases=off,workers=2,shuffle "${for_all[@]}"
fi
compare leases=on "${for_all[@]}"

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

    step "a direct file keeps its mount busy, and is not written once that is read-only"
    mount --bind mnt part
    # shellcheck disable=SC2016 # It is Perl.
    coproc wappa run -- perl -e '$| = 1; open F, ">part/open"; print syswrite(F, "x") // $!, "\n" while <STDIN>'
    # write_expecting ANSWER
    write_expecting() { echo >&"${COPROC[1]}" && read -r -u "${COPROC[0]}" && same "the write" "$REPLY" "$1"; }
    for _ in 1 2 3; do write_expecting 1; done
    refused busy umount part
    mount -o remount,bind,ro part
    write_expecting "Read-only file system"
    { kill "$COPROC_PID" && wait "$COPROC_PID"; } || true
    umount part
    same "the file" "$(<mnt/open)" xxx
fi

step "a confined process is refused what it is refused without the library"
# stays_confined HOW [WRAPPER...]
stays_confined() {
    refused "Permission denied" "${@:2}" wappa run -- ./confine "$1" rm -f mnt/d/f
    refused "Permission denied" "${@:2}" ./confine "$1" wappa run -- rm -f mnt/d/f
}
chmod a+rwx mnt/d
for how in landlock seccomp fatal-seccomp; do
    if ! ./confine $how true; then
        echo "this kernel has no $how, so that does not run"
        continue
    fi
    stays_confined $how
    if ((EUID == 0)); then stays_confined $how "${as_user[@]}" env "PATH=$SCRATCH/bin:$PATH"; fi
done
if ((EUID == 0)) && ./confine landlock true; then stays_confined landlock-as-root; fi

step "a watcher without the library sees every change, also after a recovery"
mkdir mnt/watched
inotifywait --monitor --event create,modify,moved_to,delete --format %e mnt/watched >events 2>started &
watcher=$!
eventually grep -q established started
has_events() { (($(wc -l <events) >= $1)); }
for count in 4 8; do
    wappa run -- sh -c 'cd mnt/watched; echo x >a; mv a b; rm b'
    eventually has_events $count
    kill -KILL "$(wappa status mnt | awk '$1 == "server_pid" { print $2 }')"
    eventually wappa status mnt >/dev/null
done
{ kill $watcher && wait $watcher; } || true
same "the events" "$(xargs <events)" "CREATE MODIFY MOVED_TO DELETE CREATE MODIFY MOVED_TO DELETE"
# The placeholder's flags show that the directory is direct again.
# shellcheck disable=SC2016 # It is Perl.
eventually wappa run -- perl -e 'open F, ">mnt/watched/f"; open I, "$ENV{FDINFO}/" . fileno F; exit !grep /flags:.01.{7}$/, <I>'
end_direct_volume

step "a mount that is not direct"
wappa mount image mnt
same "the file" "$(wappa run -- head mnt/d/f)" text
wappa run -- wappa umount mnt

step "the command"
status() { "$@" 2>/dev/null || echo $?; }
same "its status" "$(status wappa run sh -c 'exit 7')" 7
same "a 32-bit program's errors" "$(wappa run -- /lib32/libc.so.6 2>&1 >/dev/null)" ""
same "a missing program" "$(status wappa run -- ./none)" 127
same "a directory" "$(status wappa run -- ./bin)" 126
refused "cannot run ./none: No such file" wappa run -- ./none
same "the list" "$(LD_PRELOAD=$SCRATCH/libearly.so wappa run -- bin/wappa run -- printenv LD_PRELOAD)" \
    "$SCRATCH/libearly.so:$SCRATCH/lib/wappa/preload/\$PLATFORM/libwappa_preload.so"
rm -r lib
refused "cannot build libwappa_preload.so: cargo is not installed" env -u CARGO PATH=/nowhere bin/wappa run -- true
