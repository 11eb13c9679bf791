# shellcheck shell=bash
# Helpers for the tests that run the scripts in tests/suites/guest, each in a guest of its own.

# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")

# Builds pjdfstest and fsx, once. Only fsx's own loops are worth the optimizer's time.
# Tests take turns, since `cargo install` moves the programs away from under a second one.
install_crates() {
    mkdir -p "$target/suites"
    flock "$target/suites" \
        cargo install --quiet --locked --root "$target/suites" --target-dir "$target/suites/build" \
        --debug --config profile.dev.debug=false --config profile.dev.package.fsx.opt-level=3 \
        pjdfstest@0.2.2 fsx@0.3.2
}

# new_disk SIZE makes the image that the next guest gets as /dev/vda.
new_disk() {
    rm -f "$SCRATCH/disk"
    truncate --size "$1" "$SCRATCH/disk"
}

# guest_command [VM_OPTION...] -- NAME ARG... sets `command` to run tests/suites/guest/NAME.sh.
guest_command() {
    command=(wappa vm --disk "$SCRATCH/disk" --disk-cache unsafe --share "$SCRATCH")
    while [[ $1 != -- ]]; do command+=("$1") && shift; done
    command+=(-- env "SCRATCH=$SCRATCH" "TARGET=$target" "SWITCHES=${SWITCHES-}" bash "tests/suites/guest/$2.sh" "${@:3}")
}

# in_guest [VM_OPTION...] -- NAME ARG...
in_guest() {
    local command
    guest_command "$@"
    step "$*"
    "${command[@]}" </dev/null
}

# pack_project TARBALL [MEMBER] leaves a source tree in project.tar, and its repository in git.tar.
pack_project() (
    export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
    cd "$SCRATCH" && mkdir project || exit
    tar --extract --file "$1" --no-same-owner --strip-components 1 -C project \
        --wildcards --no-wildcards-match-slash "${@:2}"
    tar --create --file project.tar --owner 0 --group 0 project
    git init --quiet --bare project.git
    git --git-dir project.git --work-tree project add --force .
    git --git-dir project.git --work-tree project -c user.name=test -c user.email=test@localhost \
        commit --quiet --message project
    git --git-dir project.git gc --quiet
    tar --create --file git.tar --owner 0 --group 0 project.git
)
