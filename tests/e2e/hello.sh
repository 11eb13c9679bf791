#!/bin/bash
# examples/hello shows its one file, and takes no changes.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
hello=$(dirname "$(command -v wappa)")/examples/hello
enter_scratch

wappa mount none mnt --fs "$hello"
same listing "$(ls mnt)" hello.txt
same contents "$(cat mnt/hello.txt)" "Hello, world!"
same tail "$(tail -c +8 mnt/hello.txt)" "world!"
refused "No such file" cat mnt/other
refused "mnt/other" touch mnt/other
refused "mnt/hello.txt" tee -a mnt/hello.txt
wappa umount mnt
