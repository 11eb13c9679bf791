#!/bin/bash
# File systems with no disk format in the kernel: on a directory, on an archive, and computed.
# vm: --fs examples/cryptfs/dir --fs examples/zipfs --fs tests/livefs --fs tests/forgetfulfs
# kernels: latest
# soak-kernels: stable
# races: yes
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh
# shellcheck source=tests/suites/directory.sh
source tests/suites/directory.sh
# shellcheck source=tests/suites/live.sh
source tests/suites/live.sh
# shellcheck source=tests/suites/restarts.sh
source tests/suites/restarts.sh
top=$PWD
mkfs.ext4 -q /dev/vda
mount /dev/vda /mnt
cd /mnt
mkdir mnt

check_dirfs kernel
check_cryptdirfs kernel cryptdirfs

step "dirfs: upgrades"
mkdir back
mount -t dirfs back mnt
disturb 3 dirfs change_names keep_files_open
umount mnt

step "a forget that overtakes a lookup"
mkdir -p back/found
echo text >back/found/file
mount -t forgetfulfs back mnt
same "what was found" "$(cat mnt/found/file)" text
umount mnt

step "zipfs"
pack_zip "$top"
wappa mount tree.zip mnt --host kernel --fs zipfs
compare_tree
umount mnt

mount -t livefs none mnt
check_open_files
check_waiting
umount mnt

# This fails if a mount has kept any of the directory's inodes.
cd /
umount /mnt
fsck.ext4 -fn /dev/vda
