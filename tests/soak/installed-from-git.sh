#!/bin/bash
# `cargo install --git`, and then projects that depend on Wappa by git URL, with no checkout left.
# timeout: 7200
set -euo pipefail
# shellcheck source=tests/suites/projects.sh
source tests/suites/projects.sh

commit() {
    git -C "$SCRATCH/origin" add --all
    git -C "$SCRATCH/origin" -c user.name=test -c user.email=test@localhost commit --quiet -m "$1"
}

# borrow FROM TO NAME...: links to those of the names that exist.
borrow() {
    local name
    mkdir "$2"
    for name in "${@:3}"; do
        if [[ -e $1/$name ]]; then ln -s "$1/$name" "$2"; fi
    done
}

git init --quiet "$SCRATCH/origin"
git ls-files -z | xargs -0 cp --parents -t "$SCRATCH/origin"
commit "This tree"
url=file://$SCRATCH/origin

# Only what was downloaded is kept: the crates, and the guest.
borrow "${CARGO_HOME:-$HOME/.cargo}" "$SCRATCH/cargo" registry config.toml
borrow "${WAPPA_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/wappa}" "$SCRATCH/cache" tree images rust-src
export CARGO_HOME=$SCRATCH/cargo WAPPA_CACHE=$SCRATCH/cache PATH=$SCRATCH/cargo/bin:$PATH
unset CARGO_TARGET_DIR
cd "$SCRATCH"

step "installing"
cargo install --quiet --locked --git "$url" wappa-cli
rm -rf cargo/git
same "the program" "$(command -v wappa)" "$SCRATCH/cargo/bin/wappa"
refused "cargo is not installed; install Rust" without cargo wappa vm -- true

step "a project with a version and a patch of its own"
wappa new fs notes --git "$url"
cd notes
cargo update --quiet log --precise 0.4.22
guard=$(cargo metadata --quiet --format-version 1 | grep -o '/[^"]*/scopeguard-[0-9.]*/' | sed -n 1p)
cp -r "$guard" ../scopeguard
echo '/// Only here.
pub const PATCHED: () = ();' >>../scopeguard/src/lib.rs
cargo add --quiet scopeguard --no-default-features
printf '\n[patch.crates-io]\nscopeguard = { path = "../scopeguard" }\n' >>Cargo.toml
echo 'const _: () = scopeguard::PATCHED;' >>src/lib.rs
cargo fetch --quiet

step "Wappa moves on, and the project stays at its commit"
pinned=$(git -C ../origin rev-parse HEAD)
echo 'compile_error!("a later commit");' >>../origin/api/wappa/src/lib.rs
echo 'MODULE_INFO(later, "yes");' >>../origin/sched/host/module/control.c
commit "A later one"
upgrade_file_system notes
for lock in "$WAPPA_CACHE"/builds/*/lab/crates/notes-*/Cargo.lock; do
    same "Wappa in $lock" "$(grep -A2 -x 'name = "wappa"' "$lock" | grep -o '#.*')" "#$pinned\""
    same "log in $lock" "$(grep -A1 -x 'name = "log"' "$lock" | tail -n 1)" 'version = "0.4.22"'
done

step "a scheduler on the later commit, with that commit's host"
cd ..
wappa new sched turns --git "$url" --rev "$(git -C origin rev-parse HEAD)"
cd turns
upgrade_policy turns
grep -qa later=yes target/wappa/*/wappa_sched.ko || fail "the host is not the project's"
wappa test

step "all of wappa test"
cd ../notes
wappa test

step "a project on the embedded source, and the built-in modules"
cd ..
wappa new fs plain
(cd plain && wappa build --kernel latest)
wappa vm --kernel latest --timeout 10m -- sh -c \
    'mount -t memfs none /mnt && wappa sched start wfq && wappa sched stop && command -v wappa-track'
