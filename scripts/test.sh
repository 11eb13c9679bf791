#!/bin/bash
# scripts/test.sh [--soak] [WORD...] runs the tests, or those whose names hold one of the words.
#
#   lint/NAME          a check in run-test.sh
#   cargo              the workspace's Rust tests
#   guest/NAME@KERNEL  tests/guest/NAME.sh, as root in a guest of its own, on each kernel
#   e2e/NAME           tests/e2e/NAME.sh, on this machine
#   soak/NAME          tests/soak/NAME.sh, likewise; --soak runs these in place of the others
#
# A new script is found by its name. run-test.sh tells what it may expect.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."

soak=
if [[ ${1-} == --soak ]]; then soak=yes && shift; fi
words=("${@:-}")
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
verdicts=$(mktemp)
trap 'rm -f "$verdicts"' EXIT

scripts_in() {
    local script
    for script in "tests/$1"/*.sh; do
        [[ $script == */lib.sh ]] || echo "$1/$(basename "$script" .sh)"
    done
}

all_tests() {
    local name kernel kernels
    if [[ $soak ]]; then
        scripts_in soak
    else
        printf '%s\n' lint/{rustfmt,shellcheck,clippy,kernel-clippy,rustdoc} cargo
        scripts_in e2e
        for name in $(scripts_in guest); do
            kernels=$(sed -n 's/^# kernel: *//p' "tests/$name.sh")
            for kernel in ${kernels:-stable latest}; do echo "$name@$kernel"; done
        done
    fi
}

# chosen PATTERN: the tests that were asked for and whose names start so.
chosen() {
    all_tests | grep -F "${words[@]/#/--regexp=}" | grep -E "^($1)"
}

# run PATTERN AT_ONCE
run() {
    chosen "$1" | xargs -r -d '\n' -n 1 -P "$2" scripts/run-test.sh | tee -a "$verdicts" || true
    # A runner that died has failed too.
    local name
    while read -r name; do
        grep -qF " $name (" "$verdicts" || echo "FAIL $name (no verdict)" | tee -a "$verdicts"
    done < <(chosen "$1")
}

run_cargo() {
    local runner=(--config "target.'cfg(unix)'.runner = ['$PWD/scripts/cargo-runner.sh']")
    ((EUID != 0)) || runner=()
    timeout --foreground 20m cargo test --workspace --locked --no-fail-fast "${runner[@]}" 2>&1 |
        grep --line-buffered -Ev '^(running [0-9]+ tests?)?$' | tee -a "$verdicts" ||
        echo "FAIL cargo (see above)" | tee -a "$verdicts"
}

conclude() {
    awk '/^PASS / { passed++ }
         /^SKIP / { skipped++ }
         /^FAIL / { failed++; print }
         /^test result: / { passed += $4; failed += $6; skipped += $8 }
         END {
             printf "%d passed, %d failed%s\n", passed, failed, skipped ? ", " skipped " skipped" : ""
             exit failed || !passed
         }' "$verdicts"
}

if ! chosen . >/dev/null; then
    echo "test.sh: no test has such a name; they are: $(all_tests | xargs)" >&2
    exit 2
fi

# One build serves all. It has `wappa` and the lab's driver besides the Rust tests.
echo "Building"
cargo build --quiet --workspace --all-targets --locked || echo "FAIL build (see above)" >>"$verdicts"
export PATH=$target/debug:$PATH LAB=$target/debug/examples/lab

if [[ ! -s $verdicts ]]; then
    run lint/ 1
    if chosen cargo >/dev/null; then run_cargo; fi
    if chosen 'e2e|guest|soak' >/dev/null; then
        # Done here, this counts against no test's time limit.
        echo "Preparing the guests"
        for kernel in stable latest; do
            wappa vm --kernel $kernel --timeout 5m -- true </dev/null ||
                echo "FAIL boot@$kernel (see above)" >>"$verdicts"
        done
        run 'e2e|guest|soak' 2
    fi
fi
echo "Finished in $((SECONDS / 60)) min $((SECONDS % 60)) s"
conclude
