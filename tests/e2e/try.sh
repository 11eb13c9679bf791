#!/bin/bash
# What `make try` shows, and what its first step says on other distributions.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

shown=$(scripts/try.sh "$SCRATCH")
echo "$shown"
for words in "upgraded" "A standby took over" "lines are there"; do
    [[ $shown == *"$words"* ]] || fail "it did not say '$words'"
done

# A machine with no apt and no compiler.
mkdir "$SCRATCH/bin"
for program in awk dirname fusermount3; do ln -s "$(command -v $program)" "$SCRATCH/bin"; done
elsewhere() { PATH=$SCRATCH/bin OS_RELEASE=$SCRATCH/os-release scripts/install-deps.sh "$@"; }
printf '%s\n' ID=rocky 'ID_LIKE="rhel centos fedora"' >"$SCRATCH/os-release"
refused "try again: gcc" elsewhere --fuse
refused " glibc-devel elfutils-libelf-devel " elsewhere
echo ID=unknown >"$SCRATCH/os-release"
refused " libc6-dev libelf-dev " elsewhere
ln -s "$(command -v cc)" "$SCRATCH/bin"
elsewhere --fuse
