# shellcheck shell=sh
# Functions for the scripts that make what QEMU boots. The lab puts this text before each of those.

# word FILE OFFSET BYTES prints a little-endian number.
word() { od -An -tu"$3" -j"$2" -N"$3" "$1" | tr -d ' '; }

# unpack_kernel FILE: an emulated CPU takes seconds to unpack a kernel, so QEMU gets what is inside.
unpack_kernel() {
	if [ "$(word "$1" 514 4)" = $((0x53726448)) ]; then
		# "HdrS": the x86 boot protocol. The payload's last four bytes are its size.
		start=$((($(word "$1" 497 1) + 1) * 512 + $(word "$1" 584 4)))
		tail -c +$((start + 1)) "$1" | head -c $(($(word "$1" 588 4) - 4)) | zstd -dc
	elif [ "$(word "$1" 4 4)" = $((0x676d697a)) ]; then
		# "zimg": EFI's compressed image.
		tail -c +$(($(word "$1" 8 4) + 1)) "$1" | head -c "$(word "$1" 12 4)" | zstd -dc
	else
		cat "$1"
	fi
}

# initrd ROOT RELEASE prints an archive of busybox and the modules that reach the guest's root,
# numbered in loading order.
initrd() (
	cd "$(mktemp -d)" || exit
	mkdir bin modules
	cp "$1/usr/bin/busybox" bin
	modprobe --dirname "$1" --set-version "$2" --all --show-depends \
		virtio_pci virtio_console virtio_blk ext4 overlay 9pnet_virtio 9p >order
	awk '$1 == "insmod" && !seen[$2]++ { print 100 + NR, $2 }' order | while read -r number file; do
		zstd -dcf "$file" >"modules/$number.ko"
	done
	find bin modules | busybox cpio -o -H newc
	rm -r "$PWD"
)

# boot_files ROOT RELEASE DIR leaves in DIR the release, the kernel itself and the start of an initrd.
boot_files() {
	mkdir -p "$3"
	echo "$2" >"$3/release"
	unpack_kernel "$1/boot/vmlinuz-$2" >"$3/vmlinux"
	initrd "$1" "$2" >"$3/initrd"
}

# pack DIR IMAGE
pack() {
	size_mib=$(du -smx "$1" | cut -f1)
	inodes=$(du -sx --inodes "$1" | cut -f1)
	mke2fs -q -t ext4 -b 4096 -m 0 -O ^has_journal,^metadata_csum -N $((inodes + 1000)) -d "$1" \
		"$2" $((size_mib * 5 / 4 + 16))M
}

# pack_kernel RELEASE: from the kernel in `files`, leaves in /mnt the boot files and layer.img. The same
# drivers are kept as in the tree.
pack_kernel() (
	cd files || exit
	set -f
	# shellcheck disable=SC2046 # It is a list of words.
	find "./usr/lib/modules/$1/kernel" '(' -path '*/kernel/drivers/*' -o -path '*/kernel/sound/*' ')' \
		-type f $(sed -n 's/^path-include=/! -path /p' /etc/dpkg/dpkg.cfg.d/99mmdebstrap) -delete
	ln -s usr/lib lib
	depmod --basedir "$PWD" "$1"
	boot_files "$PWD" "$1" /mnt
	rm lib
	pack . /mnt/layer.img
)
