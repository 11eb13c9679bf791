#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process. It assembles the root and hands over to supervise.sh.
#
# The initrd brings /upper, the files to lay over the root image. Among them are the settings of
# this run, which src/vm/guest.rs writes as shell functions.
set -e
/bin/busybox mkdir -p /proc /sys /dev /lower /layer /work /new
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s /bin
export PATH=/bin
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
# shellcheck source=/dev/null
. /upper/usr/lib/wappa/settings

for module in /modules/*.ko; do
	# A driver for a CPU feature refuses to load without it, and a generic one follows.
	insmod "$module" || true
done

# device CLASS ATTRIBUTE VALUE waits for such a device, and leaves its node in $node.
device() {
	while :; do
		for node in "/sys/class/$1"/*; do
			value=
			read -r value 2>/dev/null <"$node/$2" || true
			node=/dev/${node##*/}
			if [ "$value" = "$3" ] && [ -e "$node" ]; then return; fi
		done
		usleep 5000
	done
}

# share TAG ro|rw PATH
share() {
	mkdir -p "/new$3"
	options=$2,trans=virtio,version=9p2000.L,msize=512000
	# Linux before 6.4 lacks this way of caching.
	mount -t 9p -o "$options,cache=readahead" "$1" "/new$3" || mount -t 9p -o "$options" "$1" "/new$3"
}

device block serial wappa-root
mount -t ext4 -o ro "$node" /lower
lower=/lower
for layer in $(layers); do
	device block serial "wappa-layer$layer"
	mkdir "/layer/$layer"
	mount -t ext4 -o ro "$node" "/layer/$layer"
	lower=/layer/$layer:$lower
done
mount -t overlay -o lowerdir="$lower",upperdir=/upper,workdir=/work root /new

# With no udev, these nodes must exist beforehand: opening one loads its module.
mkdir -p /dev/pts /dev/shm /dev/mapper
[ -e /dev/fuse ] || mknod /dev/fuse c 10 229
[ -e /dev/loop-control ] || mknod /dev/loop-control c 10 237
[ -e /dev/mapper/control ] || mknod /dev/mapper/control c 10 236
chmod 666 /dev/fuse
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /new/tmp
mount -t tmpfs -o mode=755 tmpfs /new/run
mount -t debugfs debugfs /sys/kernel/debug
mount -t tracefs tracefs /sys/kernel/tracing
mount -t cgroup2 cgroup2 /sys/fs/cgroup
for dir in /dev /proc /sys; do mount -o rbind $dir /new$dir; done
mount_shares
hostname wappa
ip link set lo up

device virtio-ports name stdin && exec 4<"$node"
device virtio-ports name stdout && exec 5>"$node"
device virtio-ports name stderr && exec 6>"$node"
device virtio-ports name control && exec 7<>"$node"

# Not switch_root, which would delete /upper. The kernel's own calls to modprobe follow this move,
# because the first process shares its root directory with them.
cd /new
mount -o move . /
exec chroot . /bin/sh /usr/lib/wappa/supervise
