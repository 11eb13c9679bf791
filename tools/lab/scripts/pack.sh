#!/bin/sh
# Runs in the Debian tree, and leaves in /mnt what QEMU boots: root.img, and a directory for each of
# the two usual kernels.
set -eu

for kernel in stable latest; do
	boot_files / "$(cat "/etc/wappa/$kernel")" "/mnt/$kernel"
done

# A plain bind mount shows the tree without what is mounted in it.
mount --bind / /media
pack /media /mnt/root.img
