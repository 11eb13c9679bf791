#!/bin/bash
# An author's way from `wappa new` to a live upgrade in the guest, and the mistakes along it.
# timeout: 2400
set -euo pipefail
# shellcheck source=tests/suites/projects.sh
source tests/suites/projects.sh

# With these, `cargo test` in a project finds much of what it needs in the workspace's build.
CARGO_TARGET_DIR=$(realpath "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=line-tables-only
mkdir "$SCRATCH/my projects"
cd "$SCRATCH/my projects"

step "bad input"
for name in MyFs 9p "a b" ü a.b . "$(printf 'x%.0s' {1..32})"; do
    refused "cannot name a crate and a kernel module" wappa new fs "$name"
done
refused "belongs to Rust" wappa new fs match
refused "belongs to the kernel" wappa new fs ext4
refused "belongs to Wappa" wappa new sched wappa-sched
refused "belongs to a crate that Wappa uses" wappa new fs serde-bytes
refused "is not Wappa's source" wappa new fs a --path .
refused "give a URL" wappa new fs a --git ../wappa
refused "cannot create none/a" wappa new fs none/a
refused "make one with \`wappa new\`" wappa build
same "what those have left" "$(ls -A)" ""

wappa new fs my-fs
refused "exists already" wappa new sched my-fs
cd my-fs
same "mentions of the example" "$(grep -ril tinyfs src tests Cargo.toml)" ""

step "wappa test"
wappa test | tee "$SCRATCH/said"
for part in "cargo test" "the crash explorer" "a mount on the "{fuse,direct,kernel}" host"; do
    grep -qFx "passed: $part" "$SCRATCH/said" || fail "wappa test has left out $part"
done

step "mistakes"
# refused_with SED_SCRIPT TEXT: with that edit, the build must fail and say TEXT.
refused_with() {
    cp src/lib.rs "$SCRATCH/lib.rs"
    sed -i "$1" src/lib.rs
    refused "$2" wappa build --kernel stable
    cp "$SCRATCH/lib.rs" src/lib.rs
}
refused_with '/forbid(unsafe_code)/d; /^extern crate alloc/a unsafe fn _f() {}' "runs only safe Rust"
refused_with '/^extern crate alloc/a use std::fs;' "the kernel has no \`std\`"
refused_with '/no_std/d' "lacks #![no_std]"
refused_with '/fn statfs/a core::hint::black_box(&mut [0u8; 12000]);' "src/lib.rs:"
refused "cargo is not installed; install Rust" without cargo wappa vm -- true
refused "ld is not installed; install the package binutils" without ld wappa build
refused "has no kernel's headers" wappa build --headers src

sed -i 's/^name = "my-fs"/name = "dm-crypt"/' Cargo.toml
refused "Linux has a module called dm-crypt" wappa build --kernel stable
sed -i 's/^name = "dm-crypt"/name = "my-fs"/' Cargo.toml

upgrade_file_system my-fs

step "a scheduler"
cd ..
wappa new sched my-policy
cd my-policy
refused "has no sched_ext" wappa build --kernel stable
wappa test | tee "$SCRATCH/said"
grep -qFx "passed: a start in the guest" "$SCRATCH/said"
upgrade_policy my-policy
