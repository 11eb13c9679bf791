#!/bin/sh
# Installs what `make demo` and the tests need on Debian or Ubuntu, besides Rust, and any
# packages that it is given.
# When nothing is missing it prints nothing and needs neither root nor a network.
set -eu

build="binutils clang dpkg-dev gcc libc6-dev libelf-dev linux-libc-dev make pkg-config zlib1g-dev"
lab="ca-certificates debian-archive-keyring gpg mmdebstrap mount qemu-system-x86 uidmap"
tests="acl attr bindfs e2fsprogs fuse-zip fuse3 gdb git inotify-tools libc6-i386 libleveldb-dev perl"
tests="$tests rocksdb-tools rust-coreutils shellcheck sqlite3 unzip xz-utils zip $*"

fail() {
	echo "install-deps: $*" >&2
	exit 1
}

command -v apt-get >/dev/null ||
	fail "this is not Debian or Ubuntu; install the equivalents of: $build $lab $tests"

installed=" $(dpkg-query --show --showformat '${db:Status-Status}:${Package} ')"
set --
for package in $build $lab $tests; do
	case $installed in
	*" installed:$package "*) ;;
	*) set -- "$@" "$package" ;;
	esac
done
[ $# -gt 0 ] || exit 0

sudo=
if [ "$(id -u)" -ne 0 ]; then
	command -v sudo >/dev/null || fail "there is no sudo; as root, run: apt-get install $*"
	sudo=sudo
fi
apt() { $sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120 "$@"; }

echo "install-deps: installing $*" >&2
# An unrelated source that is down fails the update, and need not stop the installation.
apt update || true
apt install --no-install-recommends "$@" || fail "apt could not install $*; see its message above"
