#!/bin/bash
# Adds images and traces that the `wappa` on the PATH writes. Run it as root, once for each release
# that changes a format. What a release has kept is never changed.
set -euo pipefail
kept=$(realpath "$(dirname "$0")")
release=$(wappa --version) release=${release#wappa }
if compgen -G "$kept/images/$release-*" >/dev/null; then
    echo "keep.sh: $release has been kept already" >&2
    exit 1
fi
scratch=$(mktemp -d)
trap 'umount --quiet "$scratch/mnt" || true; rm -rf --one-file-system "$scratch"' EXIT
cd "$scratch"
mkdir mnt

# keep_image FS: it has a checkpoint, commits in its log, and an orphan.
keep_image() {
    wappa mkfs "$1" --size 16M --label kept --fs "$1"
    wappa mount "$1" mnt --fs "$1" -o noatime
    (cd mnt && bash "$kept/everything.sh" && mkdir many && touch many/{1..100})
    wappa umount mnt
    wappa mount "$1" mnt --fs "$1" -o noatime,commit=3600
    seq 3000 >mnt/original
    cp mnt/original mnt/copy
    exec 3>mnt/orphan
    rm mnt/orphan mnt/many/7
    (cd mnt && bash "$kept/describe.sh") >"$kept/images/$release-$1.txt" 3>&-
    sync mnt/original mnt/copy mnt
    xz -9 <"$1" >"$kept/images/$release-$1.img.xz"
    exec 3>&-
    wappa umount mnt
}

keep_trace() {
    wappa mkfs traced --size 16M
    wappa mount traced mnt --record trace
    (cd mnt && bash "$kept/everything.sh" && touch original && mv original moved && rm -r dir)
    wappa umount mnt
    install -m 644 trace "$kept/traces/$release-wappafs.trace"
}

keep_recording() {
    wappa vm --kernel latest --take-turns --timeout 5m -- sh -c \
        'wappa sched start wfq --timeout-ms 30000 --record /tmp/it && wappa sched upgrade wfq &&
         wappa sched stop && cp /tmp/it recording'
    wappa replay recording --list | wc -l >"$kept/traces/$release-wfq.lines"
    xz -9 <recording >"$kept/traces/$release-wfq.sched.xz"
}

keep_image wappafs
keep_image wappafs-prov
keep_trace
keep_recording
