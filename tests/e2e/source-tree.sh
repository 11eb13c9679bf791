#!/bin/bash
# source-tree.sh [TARBALL SIZE]: each host unpacks a source tree, clones a repository and
# builds it. The other host checks the result and deletes it, and then all the space must be back.
# kernels: stable
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh

sample=$("$LAB" sample-source)
(($#)) || set -- "$sample" 256M
tarball=$1 size=$2

# listing DIR: what `diff` does not compare.
listing() {
    find "$1" -mindepth 1 -type d -printf '%P %m\n' -o -type f -printf '%P %m %T@\n' | LC_ALL=C sort
}

timed() {
    local started=$SECONDS what=$1
    shift
    "$@"
    echo "    $what: $((SECONDS - started)) s"
}

# fill NAME TAR
fill() {
    mkdir -p "mnt/$1/tree"
    timed unpack tar --extract --preserve-permissions --no-same-owner --file "$2" -C "mnt/$1/tree"
    timed sync sync --file-system mnt
    git clone --quiet --no-local sample.git "mnt/$1/clone"
    git -C "mnt/$1/clone" fsck --strict --no-progress
    timed build make --silent -C "mnt/$1/clone" -j2 bzip2 CFLAGS=-O0
    (cd "mnt/$1/clone" && ./bzip2 -1 <sample1.ref | cmp - sample1.bz2)
}

# inspect_and_delete NAME
inspect_and_delete() {
    timed diff diff -r --no-dereference reference/tree "mnt/$1/tree"
    listing "mnt/$1/tree" | diff reference.txt -
    git -C "mnt/$1/clone" fsck --strict --no-progress
    git -C "mnt/$1/clone" diff --exit-code HEAD
    timed delete rm -rf "mnt/$1"
}

# The tar file and the reference come as disks, because a share is slow.
in_kernel() {
    local prepare='chmod a+r /dev/vdb; mount -t ext4 -o ro /dev/vdc reference;'
    wappa vm --kernel "$KERNEL" --disk image --disk tree.tar --disk reference.ext4 \
        -- bash -c "set -e; $prepare $(guest_script "$@")"
}

space() {
    stat --file-system --format '%f blocks free, %a available' mnt
}

enter_scratch
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
unset MAKEFLAGS MAKELEVEL
mkdir -p reference/tree sample
tar --extract --file "$sample" --no-same-owner --strip-components 1 -C sample
git init --quiet --bare sample.git
git --git-dir sample.git --work-tree sample add .
git --git-dir sample.git --work-tree sample -c user.name=test -c user.email=test@localhost \
    commit --quiet --message bzip2

case $tarball in
*.xz) xz --decompress --stdout --threads 0 "$tarball" >tree.tar ;;
*) gzip --decompress --stdout "$tarball" >tree.tar ;;
esac
tar --extract --preserve-permissions --no-same-owner --file tree.tar -C reference/tree
listing reference/tree >reference.txt
mkfs.ext4 -q -d reference reference.ext4 "$size"
step "$(find reference/tree ! -type d | wc -l) files, $(du -sh --apparent-size tree.tar | cut -f1)"

wappa mkfs image --size "$size" --force
empty=$(wappa fsck image)
free=$(through_fuse space)

step "the $KERNEL kernel writes"
in_kernel fill by-kernel /dev/vdb
wappa fsck image
step "FUSE writes"
through_fuse fill by-fuse tree.tar
wappa fsck image
step "FUSE reads and deletes what the kernel wrote"
through_fuse inspect_and_delete by-kernel
step "the $KERNEL kernel reads and deletes what FUSE wrote"
in_kernel inspect_and_delete by-fuse

same "fsck" "$(wappa fsck image)" "$empty"
same "space" "$(through_fuse space)" "$free"
