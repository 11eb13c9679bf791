#!/bin/sh
# Runs in the Debian tree: kernel.sh SERIES gets the newest kernel of that series, and leaves in /mnt
# its boot files and layer.img with its modules. If Debian still has its headers, the tree gets those.
#
# The kernel's packages are only unpacked. Older ones depend on packages that have left the archive.
set -eu
series=$1
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT
apt() { DEBIAN_FRONTEND=noninteractive apt-get -o APT::Sandbox::User=root "$@"; }

# releases KIND prints the releases that have a package linux-KIND-RELEASE, the oldest first.
releases() {
	apt-cache pkgnames "linux-$1-" | sed -n "s/^linux-$1-\([0-9][0-9a-z.+]*-amd64\)\$/\1/p" | sort -V
}
has() { releases "$1" | grep -Fqx "$2"; }
newest() { awk -v start="$series." 'index($0, start) == 1' | tail -n 1; }

# From 6.19 on, a kernel and its modules have packages of their own, and the modules leave the archive
# first. The guest cannot boot without them.
bootable() {
	releases binary >binaries
	{ releases image | grep -Fvxf binaries && releases modules; } | sort -V
}

apt update --error-on=any
release=$(releases headers | newest)
if [ -n "$release" ]; then
	dpkg --configure --pending
	apt install --yes --no-install-recommends --no-upgrade "linux-headers-$release"
	apt clean
else
	release=$(bootable | newest)
fi
if [ -z "$release" ]; then
	echo "E: Debian has no such kernel with its modules; it has $(bootable | cut -d . -f 1,2 | uniq | xargs)"
	exit 1
fi

for kind in image base binary modules; do
	if has $kind "$release"; then apt download "linux-$kind-$release"; fi
done
mkdir files
for package in ./*.deb; do dpkg-deb --extract "$package" files; done
modules=$PWD/files/usr/lib/modules/$release
[ -e "files/boot/vmlinuz-$release" ] || install -D "$modules/vmlinuz" "files/boot/vmlinuz-$release"

# The same drivers are kept as in the tree.
set -f
# shellcheck disable=SC2046 # It is a list of words.
find "$modules/kernel/drivers" "$modules/kernel/sound" -type f \
	$(sed -n 's/^path-include=/! -path /p' /etc/dpkg/dpkg.cfg.d/99mmdebstrap) -delete
set +f
ln -s usr/lib files/lib
depmod --basedir "$PWD/files" "$release"
boot_files "$PWD/files" "$release" /mnt
rm files/lib
pack files /mnt/layer.img
