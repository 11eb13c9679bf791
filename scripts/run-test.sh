#!/bin/bash
# Runs one test for test.sh, and prints its verdict. Its output goes to target/test-logs.
#
# A script is run by bash from the top of the source tree, with `wappa` on the PATH. It passes with
# status 0. With 77 it is skipped, and its last line says why.
#
#   Everywhere      $SUITE_NAME is the `make` target: check, test or soak.
#   In the guest    /dev/vda and /dev/vdb are empty disks of 1 GiB, and slab_debug is on.
#                   $TARGET is Cargo's target directory.
#   On the host     $SCRATCH is an empty directory, and $LAB is tools/lab/examples/lab.rs.
#                   $KERNEL is the kernel for its guests, if it has a `# kernels:` line.
#   # timeout: N    This line in a script gives it N seconds in place of 900.
#   # vm: OPTIONS   This line adds options to a guest test's `wappa vm`.
#   # races: yes    With this line, a guest's CPUs run at once in `make test` too, and not in turns.
set -euo pipefail

name=$1
script=tests/${name%@*}.sh
log=${CARGO_TARGET_DIR:-target}/test-logs/$name.log
if [[ $name == *@* ]]; then export KERNEL=${name##*@}; fi
# The flag U finds no more faults than F, Z and P do. It adds to a report who allocated and freed the
# object, and makes an emulated guest much slower.
if [[ $SUITE_NAME == soak ]]; then : "${SLAB_DEBUG:=FZPU}"; fi
export SLAB_DEBUG=${SLAB_DEBUG:-FZP}

lint() {
    case $1 in
    rustfmt) cargo fmt --all --check ;;
    shellcheck)
        find . -name target -prune -o -name '*.sh' -exec shellcheck --external-sources .ci/run {} +
        ;;
    clippy)
        cargo clippy --quiet --workspace --all-targets --locked -- --deny warnings &&
            cargo clippy --quiet --package wappa-store --features wappa/shuttle --test locking \
                --locked -- --deny warnings
        ;;
    kernel-clippy)
        printf '%s\n' fs/wappafs provenance/{wappafs,dirfs}-prov examples/memfs | xargs -n 1 "$LAB" clippy &&
            printf '%s\n' sched/{wfq,shinjuku,locality,arbiter} examples/roundrobin |
            xargs -n 1 "$LAB" policy-clippy
        ;;
    rustdoc) RUSTDOCFLAGS="--deny warnings" cargo doc --quiet --workspace --no-deps --locked ;;
    esac
}

setting() {
    [[ ! -f $script ]] || sed -n "s/^# $1: *//p" "$script"
}

# Nothing is deleted through a mount that a failed test left behind.
clean_up() {
    local dir
    findmnt --raw --noheadings --output TARGET | tac | while read -r dir; do
        dir=$(printf %b "$dir")
        if [[ $dir == "$SCRATCH"/* ]]; then umount --lazy "$dir" || fusermount3 -uz "$dir"; fi
    done
    rm -rf --one-file-system "$SCRATCH"
}

SCRATCH=$(realpath "$(mktemp -d -t wappa-test.XXXXXX)")
export SCRATCH
trap clean_up EXIT
mkdir -p "$(dirname "$log")"
# An emulated CPU spins while it waits for another that this machine is not running.
if [[ $SUITE_NAME == test && -z $(setting races) ]]; then export WAPPA_TAKE_TURNS=yes; fi
limit=$(setting timeout)
limit=${limit:-900}

case $name in
lint/*)
    export -f lint
    limit=1200 command=(bash -c 'lint "$@"' lint "${name#lint/}")
    ;;
cargo/doc) command=(cargo test --workspace --locked --no-fail-fast --doc) ;;
cargo/*)
    # Like Cargo, this starts the program in its crate's directory, and lets a procedural macro's
    # tests find the shared standard library.
    program=$(awk -F '\t' -v name="$name" '$1 == name { print $2 }' "$RUST_TESTS")
    command=(env --chdir "$(dirname "${name#cargo/}")" "LD_LIBRARY_PATH=$(rustc --print target-libdir)" "$program")
    # Only the command's tests, which mount, need root.
    if [[ $name == cargo/tools/cli/cli ]] && ((EUID != 0)); then
        command=(sudo --preserve-env env "PATH=$PATH" "${command[@]}")
    fi
    ;;
guest/*)
    truncate --size 1G "$SCRATCH"/vd{a,b}
    read -ra options <<<"$(setting vm)"
    kernel=(--kernel "$KERNEL")
    if [[ -v INSTALLED_KERNEL ]]; then kernel=(--installed-kernel "$INSTALLED_KERNEL"); fi
    command=(wappa vm "${kernel[@]}" --append "slab_debug=$SLAB_DEBUG" --timeout "$limit")
    command+=(--disk "$SCRATCH/vda" --disk "$SCRATCH/vdb" --disk-cache unsafe "${options[@]}")
    command+=(-- env "TARGET=$(realpath "${CARGO_TARGET_DIR:-target}")" "SUITE_NAME=$SUITE_NAME" bash "$script")
    # The guest's own limit comes first, since it shows the blocked tasks.
    ((limit += 300))
    ;;
*) command=(bash "$script") ;;
esac

# `timeout` makes a process group, and passes signals on to all of it.
timeout --verbose --kill-after 10 "$limit" "${command[@]}" </dev/null >"$log" 2>&1 &
trap 'kill $!; wait; exit 255' INT TERM
status=0
wait $! || status=$?

case $status in
0) echo "PASS $name ($SECONDS s)" ;;
77) echo "SKIP $name ($(tail -n 1 "$log"))" ;;
*) printf '%s\n' "FAIL $name ($SECONDS s, status $status, $log)" "$(tail -n 60 "$log" | sed 's/^/    /')" ;;
esac
if [[ $name == cargo/* ]]; then grep -a '^test result: .* [1-9][0-9]* passed' "$log" || true; fi
