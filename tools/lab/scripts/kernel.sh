#!/bin/sh
# Runs in the Debian tree: kernel.sh SERIES FLAVOUR CPU gets the newest kernel of that series, and leaves
# in /mnt its boot files and layer.img with its modules. If Debian still has its headers, the tree gets
# those, and a compiler for that CPU.
#
# The kernel's packages are only unpacked. Older ones depend on packages that have left the archive.
set -eu
series=$1 flavour=$2 cpu=$3
enter_work_dir

# releases KIND prints the releases that have a package linux-KIND-RELEASE, the oldest first.
releases() {
	apt-cache pkgnames "linux-$1-" | sed -n "s/^linux-$1-\([0-9][0-9a-z.+]*-$flavour\)\$/\1/p" | sort -V
}
has() { releases "$1" | grep -Fqx "$2"; }
newest() { awk -v start="$series." 'index($0, start) == 1' | tail -n 1; }

# From 6.19 on, a kernel and its modules have packages of their own, and the modules leave the archive
# first. The guest cannot boot without them.
bootable() {
	releases binary >binaries
	{ releases image | grep -Fvxf binaries && releases modules; } | sort -V
}

install_natively() (
	unset APT_CONFIG
	apt update --error-on=any
	dpkg --configure --pending
	apt install --yes --no-install-recommends --no-upgrade "$@"
	apt clean
)

# Another architecture's headers depend on its kernel, so only their parts for this one are installed.
install_foreign_headers() {
	apt download "linux-headers-$release"
	shared=$(dpkg-deb --field ./*.deb Depends | grep -Eo 'linux-(headers-[^ ,]*-common|kbuild-[^ ,]*)')
	# shellcheck disable=SC2086 # It is a list of words.
	install_natively $shared "gcc-$(echo "$cpu" | tr _ -)-linux-gnu"
	if has base "$release"; then apt download "linux-base-$release"; fi
	for package in ./*.deb; do dpkg-deb --extract "$package" /; done
	rm ./*.deb
}

use_packages_of "${flavour%%-*}"
release=$(releases headers | newest)
if [ -z "$release" ]; then
	release=$(bootable | newest)
elif [ -n "${APT_CONFIG-}" ]; then
	install_foreign_headers
else
	install_natively "linux-headers-$release"
fi
if [ -z "$release" ]; then
	echo "E: Debian has no such kernel with its modules; it has $(bootable | cut -d . -f 1,2 | uniq | xargs)"
	exit 1
fi

for kind in image base binary modules; do
	if has $kind "$release"; then apt download "linux-$kind-$release"; fi
done
apt download busybox-static
for package in ./*.deb; do dpkg-deb --extract "$package" files; done
modules=$PWD/files/usr/lib/modules/$release
[ -e "files/boot/vmlinuz-$release" ] || install -D "$modules/vmlinuz" "files/boot/vmlinuz-$release"

pack_kernel "$release"
