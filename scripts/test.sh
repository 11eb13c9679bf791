#!/bin/bash
# scripts/test.sh check|test|soak [WORD...] runs the tests of that `make` target, or those among them
# whose names hold one of the words. $JOBS tests run at once, by default one more than there are CPUs.
#
#   lint/NAME          a check in run-test.sh
#   cargo/DIR/NAME     a program of Rust tests from the crate in DIR; `lib` has its unit tests
#   cargo/doc          the examples in the API's documentation
#   guest/NAME@KERNEL  tests/guest/NAME.sh, as root in a guest of its own
#   e2e/NAME[@KERNEL]  tests/e2e/NAME.sh, on this machine; it may boot guests
#   soak/NAME[@KERNEL] tests/soak/NAME.sh, likewise
#
# A new script is found by its name. Two lines in it choose the kernels, with one run for each:
#
#   # kernels: NAME...       in the script's usual target; a guest test's default is both kernels
#   # soak-kernels: NAME...  further runs in `make soak`, of a script that belongs to `make test`
#
# run-test.sh tells what a script may expect.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."

# `make check` leaves out the Rust tests that need root or take long.
NOT_IN_CHECK=(cargo/tools/cli/cli)
# These start first, so that no long test is left to run alone at the end.
LONGEST=(cargo/tools/cli/cli e2e/{projects,provenance} soak/{fsx,workloads,big-directory,crash,model,volume,clean-root})

suite=${1:?say check, test or soak} && shift
words=("${@:-}")
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
verdicts=$work/verdicts
export PATH=$target/debug:$PATH LAB=$target/debug/examples/lab RUST_TESTS=$work/rust-tests
export SUITE_NAME=$suite

# Builds `wappa`, the lab's driver and the Rust tests, and prints the name and the program of each test.
build() {
    cargo build --quiet --workspace --all-targets --locked --message-format json-render-diagnostics |
        perl -MCwd -MFile::Basename -MFile::Spec -MJSON::PP -lne '
            my $built = decode_json $_;
            my $target = $built->{target};
            next unless $built->{executable} && $built->{profile}{test} && $target->{test};
            my $dir = File::Spec->abs2rel(dirname($built->{manifest_path}), getcwd);
            my $name = $target->{kind}[0] =~ /lib|macro/ ? "lib" : $target->{name};
            utf8::encode($built->{executable});
            print "cargo/$dir/$name\t$built->{executable}"' | sort
}

# scripts_in DIR SETTING [DEFAULT]: each script's name, once for each kernel that the setting lists.
# The kernel `none` stands for one run that is given no kernel.
scripts_in() {
    local script name kernel kernels
    for script in "tests/$1"/*.sh; do
        [[ $script != */lib.sh ]] || continue
        name=$1/$(basename "$script" .sh) kernels=$(sed -n "s/^# $2: *//p" "$script")
        for kernel in ${kernels:-${3-}}; do
            if [[ $kernel == none ]]; then echo "$name"; else echo "$name@$kernel"; fi
        done
    done
}

all_tests() {
    case $suite in
    check)
        printf '%s\n' lint/{rustfmt,clippy}
        cut -f 1 "$RUST_TESTS" | grep -Fvx "${NOT_IN_CHECK[@]/#/--regexp=}"
        ;;
    test)
        printf '%s\n' lint/{rustfmt,shellcheck,clippy,kernel-clippy,rustdoc}
        scripts_in e2e kernels none
        scripts_in guest kernels "stable latest"
        echo cargo/doc
        cut -f 1 "$RUST_TESTS"
        ;;
    soak)
        scripts_in soak kernels none
        scripts_in e2e soak-kernels
        scripts_in guest soak-kernels
        ;;
    esac
}

# The tests that were asked for, in the order in which they start.
chosen_tests() {
    local prefix
    all_tests | grep -F "${words[@]/#/--regexp=}" >"$work/wanted" || return
    {
        for prefix in "${LONGEST[@]}"; do grep "^$prefix" "$work/wanted" || true; done
        cat "$work/wanted"
    } | awk '!seen[$0]++'
}

# Makes the guest's image and the built-in modules, so that no test's time limit has to cover that.
prepare_guests() {
    local kernel
    echo "Preparing the guests"
    for kernel in stable latest; do
        wappa vm --kernel $kernel --timeout 5m -- true </dev/null ||
            echo "FAIL boot@$kernel (see above)" >>"$verdicts" &
    done
    wait
}

run_tests() {
    local name
    xargs -d '\n' -n 1 -P "${JOBS:-$(($(nproc) + 1))}" scripts/run-test.sh <"$work/chosen" | tee -a "$verdicts" || true
    # A runner that died has failed too.
    while read -r name; do
        grep -qF " $name (" "$verdicts" || echo "FAIL $name (no verdict)" | tee -a "$verdicts"
    done <"$work/chosen"
}

# A program of Rust tests counts as the tests that it has.
conclude() {
    awk '/^PASS / && $2 !~ /^cargo\// { passed++ }
         /^SKIP / { skipped++ }
         /^FAIL / { failed++; print }
         /^test result: / { passed += $4; skipped += $8 }
         END {
             printf "%d passed, %d failed%s\n", passed, failed, skipped ? ", " skipped " skipped" : ""
             exit failed || !passed
         }' "$verdicts"
}

echo "Building"
if ! build >"$RUST_TESTS"; then
    echo "FAIL build (see above; \`make deps\` installs the packages that it needs)" >"$verdicts"
elif ! chosen_tests >"$work/chosen"; then
    echo "test.sh: no test has such a name; they are: $(all_tests | xargs)" >&2
    exit 2
else
    if grep -Eq '^(e2e|guest|soak)/' "$work/chosen"; then prepare_guests; fi
    run_tests
fi
echo "Finished in $((SECONDS / 60)) min $((SECONDS % 60)) s"
conclude
