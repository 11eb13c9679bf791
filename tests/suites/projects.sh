# shellcheck shell=bash
# Helpers for the tests of projects from `wappa new`. They work in the project's directory.

# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

# without PROGRAM COMMAND...: runs the command with everything on the PATH but that program.
without() {
    local bin=$SCRATCH/without-$1 dir dirs
    mkdir "$bin"
    IFS=: read -ra dirs <<<"$PATH"
    for dir in "${dirs[@]}"; do
        # The first of a name wins, so ln's complaints about the others mean nothing.
        ln -s "$dir"/* "$bin" 2>/dev/null || true
    done
    rm "$bin/$1"
    env -u CARGO PATH="$bin" "${@:2}"
}

# keep_module NAME KERNEL: builds the first version, keeps it in old/, and starts on the second.
keep_module() {
    mkdir old
    wappa build --kernel "$2" >old/results
    grep -q "^$PWD/target/wappa/[^/]*/$1.ko$" old/results || fail "the module's path is not printed"
    xargs -d '\n' cp -t old <old/results
    sed -i 's/^version = "0.1.0"/version = "0.2.0"/' Cargo.toml
}

# in_guest FUNCTION ARG...
in_guest() {
    wappa vm --timeout 10m -- bash -c "set -euo pipefail; $(declare -f); ${*@Q}"
}

# upgrade_under_open_file NAME DIR
upgrade_under_open_file() {
    exec 3>>"$2/log"
    echo before >&3
    [[ $(wappa upgrade "$2" --to .) == "upgraded from $1 0.1.0 to $1 0.2.0"* ]] || fail "no upgrade"
    echo after >&3
    exec 3>&-
    wappa umount "$2"
}

upgrade_in_kernel() {
    cp image /tmp/image
    wappa mount /tmp/image /mnt --host kernel --fs "old/$1.ko"
    upgrade_under_open_file "$1" /mnt
    mount -t "$1" -o loop /tmp/image /mnt
    same "the file" "$(xargs </mnt/log)" "before after before after"
}

# upgrade_file_system NAME
upgrade_file_system() {
    step "an upgrade on FUSE"
    wappa mkfs image --size 16M --fs .
    wappa grow image --size 32M --fs .
    keep_module "$1" stable
    mkdir mnt
    wappa mount image mnt --fs "old/$1"
    upgrade_under_open_file "$1" mnt
    step "an upgrade in the guest"
    in_guest upgrade_in_kernel "$1"
}

upgrade_running_policy() {
    wappa sched start "old/$1.ko" --timeout-ms 30000
    same "the first version" "$(sched_status version)" 0.1.0
    wappa sched upgrade .
    same "the second" "$(sched_status policy) $(sched_status version)" "$1 0.2.0"
    wappa sched stop
}

# upgrade_policy NAME
upgrade_policy() {
    step "a policy's upgrade in the guest"
    keep_module "$1" latest
    in_guest upgrade_running_policy "$1"
}
