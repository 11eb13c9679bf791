#!/bin/bash
# The servers on the series whose headers Debian no longer has, and what `--kernel` refuses.
# timeout: 1800
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

for series in 6.16 6.18; do
    # shellcheck disable=SC2016 # It is for the guest.
    wappa vm --kernel $series --timeout 10m -- \
        bash -ec '[[ $(uname -r) == "$WAPPA_VM".* ]]; scripts/try.sh /tmp' | grep "A standby took over"
    refused "no headers for Linux $series" wappa vm --kernel $series --fs memfs -- true
done
refused "it has 6.12" wappa vm --kernel 2.6 -- true
