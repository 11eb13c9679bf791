#!/bin/bash
# Runs one test for test.sh, and prints its verdict. Its output goes to target/test-logs.
#
# A script is run by bash from the top of the source tree, with `wappa` on the PATH. It passes with
# status 0. With 77 it is skipped, and its last line says why.
#
#   In the guest    /dev/vda and /dev/vdb are empty disks of 1 GiB, and slab_debug is on.
#                   $TARGET is Cargo's target directory.
#   On the host     $SCRATCH is an empty directory, and $LAB is tools/lab/examples/lab.rs.
#   # timeout: N    This line in a script gives it N seconds in place of 900.
#   # vm: OPTIONS   This line adds options to a guest test's `wappa vm`.
#   # kernel: NAME  This line has test.sh run a guest test on that kernel alone.
set -euo pipefail

name=$1
script=tests/${name%@*}.sh
log=${CARGO_TARGET_DIR:-target}/test-logs/$name.log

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
        "$LAB" clippy fs/wappafs && "$LAB" clippy provenance/wappafs-prov && "$LAB" clippy examples/memfs &&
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
limit=$(setting timeout)
limit=${limit:-900}

case $name in
lint/*)
    export -f lint
    limit=1200 command=(bash -c 'lint "$@"' lint "${name#lint/}")
    ;;
guest/*)
    truncate --size 1G "$SCRATCH"/vd{a,b}
    read -ra options <<<"$(setting vm)"
    command=(wappa vm --kernel "${name##*@}" --append slab_debug=FZPU --timeout "$limit")
    command+=(--disk "$SCRATCH/vda" --disk "$SCRATCH/vdb" --disk-cache unsafe "${options[@]}")
    command+=(-- env "TARGET=$(realpath "${CARGO_TARGET_DIR:-target}")" bash "$script")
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
