#!/bin/bash
# The figures of docs/guides/subvolumes.md, beside Btrfs and overlayfs if the kernel has them: for the FUSE
# host on this machine, or for the kernel host in a guest. FILES chooses the sizes of the trees.
# kernels: none stable
# timeout: 3600
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

host=${1:-fuse}
if [[ $host == fuse ]]; then
    cargo build --quiet --release --locked --package wappa-cli
    PATH=$(realpath "${CARGO_TARGET_DIR:-target}")/release:$PATH
fi
if [[ ${KERNEL-} ]]; then
    exec wappa vm --kernel "$KERNEL" --icount --memory 3G --timeout 3500 --package btrfs-progs --package rsync \
        -- env SCRATCH=/tmp "FILES=${FILES:-10 10000 100000}" bash "$0" kernel </dev/null
fi
[[ $host == fuse ]] || modprobe --all btrfs overlay
cd "$SCRATCH"
mkdir mnt

# shellcheck disable=SC2016 # `timed` expands them.
UNTAR='mkdir $dir/new$run; tar -C $dir/new$run -xf ../tree.tar; sync -f $dir'
# shellcheck disable=SC2016
BUILD='cp -r ../sources $dir/build$run; make -s -j2 -C $dir/build$run; sync -f $dir'

# timed RUNS WHAT COMMAND... prints the median time. The command finds the run's number in $run.
timed() {
    local run start
    for ((run = 0; run < $1; run++)); do
        # A freeze that follows another at once has less to wait for.
        sleep 0.1
        start=${EPOCHREALTIME/./}
        eval "${*:3}" >../output
        echo $((${EPOCHREALTIME/./} - start))
    done | sort -n >../times
    printf '%10.1f ms  %s\n' "$(sed -n "$((($1 + 1) / 2))p" ../times)e-3" "$2"
}

# fill DIR FILES makes directories of up to 1,000 files, of which one in ten has 8 KiB and the others
# 300 bytes.
fill() {
    perl -e 'my ($top, $files) = @ARGV;
    for (0 .. $files - 1) {
        mkdir "$top/" . int($_ / 1000) unless $_ % 1000;
        open my $file, ">", "$top/" . int($_ / 1000) . "/$_" or die $!;
        print $file "x" x ($_ % 10 ? 300 : 8192);
    }' "$@"
}

# Appends to up to 100 files, evenly spread.
change() {
    local file
    for ((file = 0; file < files; file += (files + 99) / 100)); do
        echo more >>"work/$((file / 1000))/$file"
    done
}

# Each peer mounts a volume whose subvolume `work` has the files of `tree`.
start_wappa() {
    wappa mkfs image --size 32G --from tree >/dev/null
    wappa mount image mnt --host "$host"
    wappa subvolume fork mnt mnt/work
}
start_btrfs() {
    truncate -s 16G image
    mkfs.btrfs --quiet image >/dev/null
    mount -o loop image mnt
    btrfs subvolume create mnt/work >/dev/null
    cp -a tree/. mnt/work
}
# An emulated fsck would take many minutes for 1,000 generations.
stop_wappa() { wappa umount mnt && { [[ $host == kernel ]] || wappa fsck image; }; }
stop_btrfs() { umount mnt; }
snapshot_wappa() { wappa subvolume snapshot "$@"; }
snapshot_btrfs() { btrfs --quiet subvolume snapshot -r "$@"; }
fork_wappa() { wappa subvolume fork "$@"; }
fork_btrfs() { btrfs --quiet subvolume snapshot "$@"; }
delete_wappa() { wappa subvolume delete "$1"; }
delete_btrfs() { btrfs --quiet subvolume delete --commit-after "$1"; }
send_wappa() { wappa subvolume send "$1" ${2:+--since "$2"} | wappa subvolume receive received; }
send_btrfs() { btrfs --quiet send ${2:+-p "$2"} "$1" | btrfs --quiet receive received; }

# shellcheck disable=SC2016 # `timed` expands them.
measure() {
    sync -f .
    timed 15 snapshot "snapshot_$peer" work 'snapshot$run'
    timed 15 fork "fork_$peer" snapshot0 'fork$run'
    timed 15 delete "delete_$peer" 'fork$run'
    change
    "snapshot_$peer" work changed
    if [[ $peer == wappa ]]; then
        timed 1 "diff, the first time" wappa subvolume diff snapshot0 changed
        timed 5 "diff again" wappa subvolume diff snapshot0 changed
        same "the changes" "$(wc -l <../output)" $((files < 100 ? files : 100))
    fi
    ((files <= 10000)) || return 0
    mkdir received
    timed 1 "cp -a" cp -a snapshot0 copy
    timed 1 "send and receive" "send_$peer" snapshot0
    timed 1 "the same for the changes" "send_$peer" changed snapshot0
    timed 1 "rsync -a of the changes" rsync -a changed/ copy
    diff -r copy received/changed
}

# shellcheck disable=SC2016 # `timed` expands them.
measure_generations() {
    local generation
    "fork_$peer" work generation0
    for ((generation = 1; generation <= 1000; generation++)); do
        "fork_$peer" generation$((generation - 1)) generation$generation
        echo more >>generation$generation/0/$((generation % 1000))
    done
    mkdir plain
    dir=plain timed 5 "untar in a plain directory" "$UNTAR"
    dir=generation1000 timed 5 "untar in the 1,000th generation" "$UNTAR"
    dir=plain timed 3 "a build in a plain directory" "$BUILD"
    dir=generation1000 timed 3 "a build in the 1,000th generation" "$BUILD"
    timed 15 "fork among 1,000" "fork_$peer" generation1000 'last$run'
    timed 15 "delete among 1,000" "delete_$peer" 'generation$((500 + run))'
}

# On ext4, with the 500 layers that overlayfs allows. A mount's options must fit into a page.
measure_overlays() {
    local layer layers=0
    truncate -s 16G image
    mkfs.ext4 -q image
    mount -o loop image mnt
    cd mnt
    cp -a ../tree 0
    for ((layer = 1; layer < 500; layer++)); do
        mkdir -p $layer/0
        echo more >$layer/0/$layer
        layers=$layer:$layers
    done
    mkdir upper work top
    LIBMOUNT_FORCE_MOUNT2=always mount -t overlay -o "lowerdir=$layers,upperdir=upper,workdir=work" none top
    dir=top timed 5 "untar in the 500th layer" "$UNTAR"
    dir=top timed 3 "a build in the 500th layer" "$BUILD"
    umount top
    cd ..
    umount mnt
    rm image
}

mkdir sources
# An emulated compiler is slow.
if [[ $host == fuse ]]; then source_files=100; else source_files=5; fi
for ((file = 0; file < source_files; file++)); do
    printf '#include <stdio.h>\nint f%d(void) { return puts("x"); }\n' $file >sources/$file.c
done
# shellcheck disable=SC2016 # `make` expands them.
echo 'all.a: $(patsubst %.c,%.o,$(wildcard *.c)); $(AR) rc $@ $^' >sources/Makefile

peers=(wappa)
if grep -qw btrfs /proc/filesystems; then peers+=(btrfs); else echo "This kernel has no Btrfs."; fi
for files in ${FILES:-10 10000 1000000}; do
    rm -rf tree
    mkdir tree
    fill tree "$files"
    ((files != 10000)) || tar -C tree -cf tree.tar .
    for peer in "${peers[@]}"; do
        echo "$peer, $files files"
        "start_$peer"
        cd mnt
        measure
        ((files != 10000)) || measure_generations
        cd ..
        "stop_$peer"
        rm image
    done
    if ((files == 10000)) && grep -qw overlay /proc/filesystems; then
        echo "overlayfs, $files files"
        measure_overlays
    fi
done
