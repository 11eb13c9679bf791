#!/bin/bash
# Packages this release and a next one, and tries them in a clean Debian. PROFILE is as for `make deb`.
# timeout: 7200
set -euo pipefail
((EUID == 0)) || { echo "it needs root, for a chroot" && exit 77; }

# These builds must not replace the programs that other tests are running.
work=$(realpath -m "${CARGO_TARGET_DIR:-target}")/package-test
export CARGO_TARGET_DIR=$work/target
tests/package/next-release.sh "$work/next"
old=$(packaging/deb.sh "${PROFILE:-release}" | tail -n 1)
new=$("$work/next/packaging/deb.sh" "${PROFILE:-release}" | tail -n 1)
tests/package/try.sh "$work/debian" "${old%/*}" "${new%/*}"
