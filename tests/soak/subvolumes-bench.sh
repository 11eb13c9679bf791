#!/bin/bash
# The figures of docs/guides/subvolumes.md, on the FUSE host. FILES chooses the sizes of the trees.
# timeout: 3600
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

cargo build --quiet --release --locked --package wappa-cli
PATH=$(realpath "${CARGO_TARGET_DIR:-target}")/release:$PATH
cd "$SCRATCH"
mkdir mnt

# timed WHAT COMMAND...
timed() {
    local start=${EPOCHREALTIME/./}
    "${@:2}"
    printf '%10.1f ms  %s\n' "$((${EPOCHREALTIME/./} - start))e-3" "$1" >&2
}

# Directories of up to 1,000 files, of which one in ten has 8 KiB and the others 300 bytes.
fill() {
    perl -e 'for (0 .. $ARGV[0] - 1) {
        mkdir "tree/" . int($_ / 1000) unless $_ % 1000;
        open my $file, ">", "tree/" . int($_ / 1000) . "/$_" or die $!;
        print $file "x" x ($_ % 10 ? 300 : 8192);
    }' "$1"
}

send() { wappa subvolume send "$@" | wappa subvolume receive received; }

for files in ${FILES:-10 10000 100000 1000000}; do
    echo "$files files"
    rm -rf image tree
    mkdir tree
    fill "$files"
    wappa mkfs image --size 16G --from tree >/dev/null
    wappa mount image mnt
    cd mnt
    wappa subvolume fork . work
    timed snapshot wappa subvolume snapshot work one
    timed fork wappa subvolume fork one fork
    timed delete wappa subvolume delete fork
    for ((file = 0; file < files && file < 100; file++)); do echo more >>"work/0/$file"; done
    wappa subvolume snapshot work two
    timed "diff, after up to 100 changes" wappa subvolume diff one two >../changes
    same "the changes" "$(wc -l <../changes)" $((files < 100 ? files : 100))
    if ((files <= 100000)); then
        mkdir received
        timed "cp -a" cp -a one copy
        timed "send and receive" send one
        timed "send and receive, --since" send two --since one
        timed "rsync -a of the same changes" rsync -a two/ copy
        diff -r copy received/two
    fi
    cd ..
    wappa umount mnt
    wappa fsck image
done
