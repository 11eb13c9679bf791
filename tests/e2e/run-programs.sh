#!/bin/bash
# run-programs.sh [NAME...]: each of these gives the same under `wappa run` on a direct mount as on a
# plain FUSE mount, and takes the direct path.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/direct.sh
source tests/suites/direct.sh
export PROGRAMS=$PWD/hosts/direct/preload/tests/programs LC_ALL=C
(($#)) || set -- gnu_coreutils rust_coreutils sanitizer
enter_scratch
require_direct

gnu_coreutils() {
    bash "$PROGRAMS/everyday.sh"
}

rust_coreutils() {
    local dir=${RUST_COREUTILS:-/usr/lib/cargo/bin/coreutils}
    "$dir/tee" --version | grep -v GNU
    PATH=$dir:$PATH bash "$PROGRAMS/everyday.sh"
}

sanitizer() {
    gcc -g -fsanitize=address -o sanitized "$PROGRAMS/sanitized.c"
    { ./sanitized || true; } 2>&1 | grep -Eo '^0123|detected memory leaks'
    { ASAN_OPTIONS=exitcode=9 ./sanitized 10 || echo "status $?"; } 2>&1 | grep -Eo 'ERROR.*overflow|^status 9'
}

cgo() {
    CGO_ENABLED=1 go build -o ../files "$PROGRAMS/files.go"
    ../files
}

java_nio() {
    java "$PROGRAMS/Channels.java"
}

node_fs() {
    node "$PROGRAMS/files.mjs"
}

fio_io_uring() {
    fio --name job --size 16M --rw randwrite --ioengine io_uring --iodepth 8 --verify crc32c --numjobs 2 |
        grep -Eo 'err= *[0-9]+|issued rwts: total=[0-9,]+'
}

# Some of its tests fail on any FUSE mount, so only the verdicts are compared.
cpython() {
    local name
    for name in os posix io shutil tempfile fcntl mmap subprocess signal; do
        TMPDIR=$PWD python3 -m test --tempdir "$PWD" --timeout 900 --junit-xml "$name.xml" "test_$name" >&2 || true
        perl -0ne 'print $1, " ", ($2 =~ /<(skipped|error|failure)/)[0] // "ok", "\n"
            while /<testcase name="([^"]+)"(.*?)(?=<testcase|\z)/sg' "$name.xml" | sort | grep .
    done
}

mkdir plain
wappa mkfs plain.img --size 8G >/dev/null
wappa mount plain.img plain
new_direct_volume 8G
for name; do
    step "$name"
    mkdir {plain,mnt}/"$name"
    script="set -euo pipefail; $(declare -f "$name"); $name"
    (cd "plain/$name" && bash -c "$script") >expected
    before=$(served)
    (cd "mnt/$name" && wappa run -- bash -c "$script") >found
    diff expected found || fail "$name"
    (($(served) > before)) || fail "$name was never direct"
    echo "$(wc -l <found) lines are the same, with $(($(served) - before)) direct requests"
done
wappa umount plain
end_direct_volume
