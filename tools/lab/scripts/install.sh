#!/bin/sh
# Runs in the Debian tree: install.sh SUITE PACKAGE... installs the packages and both kernels.
# What is there already stays as it is, so a second run only adds what is new.
set -eu
suite=$1 arch=$(dpkg --print-architecture)
shift
export DEBIAN_FRONTEND=noninteractive INITRD=No

mirror=$(grep -Eo -m1 '[a-z+]+://[^ ]+' /etc/apt/sources.list)
cat >/etc/apt/sources.list.d/wappa.list <<LIST
deb $mirror $suite-backports main
LIST
apt-get update --error-on=any
dpkg --configure --pending

install() { apt-get install --yes --no-install-recommends --no-upgrade "$@"; }

# Prints the release of the kernel that the meta-package depends on today.
release() {
	dpkg-query --show --showformat '${Depends}' "linux-image-$arch" |
		sed -E 's/.*linux-image-([0-9][^ ,]*).*/\1/'
}

# Both kernels come through the same meta-packages, one after the other.
mkdir -p /etc/wappa
install "$@"
if [ ! -s /etc/wappa/stable ]; then
	install "linux-image-$arch" "linux-headers-$arch"
	release >/etc/wappa/stable
fi
if [ ! -s /etc/wappa/latest ]; then
	apt-get install --yes --no-install-recommends --target-release "$suite-backports" \
		linux-base "linux-image-$arch" "linux-headers-$arch"
	release >/etc/wappa/latest
fi
apt-get clean
