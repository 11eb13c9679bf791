#!/bin/sh
# Mounts a file system on one host, and reads all of it. If it is writable, a file must keep its
# contents, and on a device or a directory must do so until the next mount.
set -eu
host=$1 module=$2 type=$3 storage=$4 options=$5 wappa=$6 server=$7 given=$8
export LC_ALL=C

scratch=$(mktemp -d -t wappa-trial.XXXXXX)
image=${given:-none} dir=$scratch/mnt is_mounted=false

# Nothing is removed through a mount that is left.
clean_up() {
	if $is_mounted; then umount --lazy "$dir" 2>/dev/null || fusermount3 -uz "$dir"; fi
	rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT
trap 'exit 1' HUP INT TERM

mount_it() {
	"$wappa" mount "$image" "$dir" --host "$host" --fs "$fs" --options="$options"
	is_mounted=true
}

unmount_it() {
	"$wappa" umount "$dir"
	is_mounted=false
}

copy() {
	cp -a --no-preserve=ownership "$(realpath "$1")" "$2"
	chmod u+w "$2"
}

as_client() {
	if [ "$host" = direct ]; then "$wappa" run -- "$@"; else "$@"; fi
}

fs=$server
if [ "$host" = kernel ]; then
	modprobe "$module"
	fs=$type
fi
mkdir "$dir"
if [ "$storage" != other ]; then
	image=$scratch/image
	if [ -e "$given" ]; then
		copy "$given" "$image"
	elif [ -n "$given" ]; then
		image='' rest=$given:
		while [ -n "$rest" ]; do
			copy "${rest%%:*}" "$scratch/part${#rest}"
			image=${image:+$image:}$scratch/part${#rest} rest=${rest#*:}
		done
	elif [ "$storage" = directory ]; then
		mkdir "$image"
	elif [ "$storage" = directories ]; then
		mkdir "$image" "$scratch/second"
		image=$image:$scratch/second
	else
		"$wappa" mkfs "$image" --size 256M --fs "$server" >/dev/null
	fi
fi
mount_it
as_client find "$dir" -type f -exec cat {} + >/dev/null

head -c 300000 /dev/urandom >"$scratch/data"
if complaint=$(as_client dd if="$scratch/data" of="$dir/wappa-trial" bs=10000 conv=excl,fsync status=none 2>&1); then
	as_client cmp "$scratch/data" "$dir/wappa-trial"
	if [ "$storage" != other ]; then
		unmount_it
		mount_it
		as_client cmp "$scratch/data" "$dir/wappa-trial"
	fi
	as_client rm "$dir/wappa-trial"
else
	case $complaint in
	*"Read-only file system") echo "$type is read-only" ;;
	*) echo "$complaint" >&2 && exit 1 ;;
	esac
fi
unmount_it
