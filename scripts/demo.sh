#!/bin/bash
# One volume, two hosts: Linux's fs/ directory is written by wappafs in a guest's kernel, and read
# back by the same code through FUSE. Each host's code is replaced in the middle of that work,
# and the FUSE server is killed as well.
# `make demo` builds what this needs and runs it.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$(realpath "${CARGO_TARGET_DIR:-target}")
PATH=$target/release:$PATH

step() {
    if [[ -t 1 ]]; then printf '\n\e[1m%s\e[0m\n' "$*"; else printf '\n%s\n' "$*"; fi
}

show() {
    echo "\$ $*"
    "$@"
}

mkdir -p "$target/demo/mnt"
cd "$target/demo"
if findmnt --mountpoint mnt >/dev/null; then wappa umount mnt; fi

step "1. Get a guest, the kernel modules and Linux's source (a few minutes, the first time)"
tarball=$("$target/release/examples/lab" linux-source)
if [[ ! fs.tar -nt $tarball ]]; then
    rm -rf fs
    tar --extract --file "$tarball" --strip-components 1 --wildcards --no-wildcards-match-slash '*/fs'
    tar --create --file fs.tar.partial fs
    mv fs.tar.partial fs.tar
fi
show wappa vm --timeout 5m -- uname -sr

step "2. Unpack Linux's fs/ directory onto wappafs, inside that kernel, and upgrade meanwhile"
show wappa mkfs demo.img --size 1G --force
cat >unpack.sh <<'END'
PS4='guest# '
set -ex
mount -t wappafs /dev/vda /mnt
tar -xf fs.tar -C /mnt &
sleep 1
wappa upgrade /mnt --to /usr/lib/modules/*/extra/wappafs.ko
wait $!
df -hT /mnt
END
show wappa vm --timeout 10m --disk demo.img -- sh unpack.sh 2>&1

step "3. Mount the same image on this machine, through FUSE, and compare during an upgrade and a crash"
show wappa mount demo.img mnt -o reports=reports
trap 'wappa umount mnt' EXIT
show diff -r fs mnt/fs &
sleep 0.1
show wappa upgrade mnt --to wappafs
show kill -KILL "$(wappa status mnt | awk '$1 == "server_pid" { print $2 }')"
wait $!
wappa status mnt | grep recover
echo "All $(find mnt/fs -type f | wc -l) files are identical."

step "4. Fork the tree, break the fork, and undo that"
show wappa subvolume snapshot mnt/fs mnt/before
show wappa subvolume fork mnt/before mnt/work
show mv mnt/work/ext4 mnt/work/ext5
show rm mnt/work/Makefile
show wappa subvolume diff mnt/before mnt/work
show wappa subvolume restore mnt/work mnt/before
show diff -r fs mnt/work
trap - EXIT
show wappa umount mnt
show wappa fsck demo.img

step "Done. To look around:"
printf '  cd %q && ../release/wappa mount demo.img mnt\n' "$PWD"
