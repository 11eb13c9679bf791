#!/bin/sh
# install-deps.sh [--fuse] [PACKAGE...] installs what `make demo` and the tests need, besides Rust, and
# any packages that it is given. With --fuse it installs only what `make try` needs.
#
# When nothing is missing it prints nothing and needs neither root nor a network. It installs only on
# Debian and its relatives. Elsewhere it names what is missing, as that distribution does.
set -eu
top=$(dirname "$0")/..

build="binutils clang dpkg-dev gcc libc6-dev libelf-dev linux-libc-dev make pkg-config zlib1g-dev"
lab="ca-certificates debian-archive-keyring gpg mmdebstrap mount qemu-system-x86 uidmap"
tests="acl attr bindfs e2fsprogs fuse-zip fuse3 gdb git inotify-tools libc6-i386 libleveldb-dev perl"
tests="$tests btrfs-progs rocksdb-tools rsync rust-coreutils shellcheck sqlite3 strace unzip xz-utils zip"
case ${1-} in
--fuse) shift && fuse_only=yes wanted="ca-certificates fuse3 gcc libc6-dev $*" ;;
*) fuse_only='' wanted="$build $lab $tests $*" ;;
esac

fail() {
	echo "install-deps: $*" >&2
	exit 1
}

has() { command -v "$1" >/dev/null; }

# Prints this distribution's names for Debian's packages.
translate() {
	# shellcheck source=/dev/null
	ids=$(. "${OS_RELEASE:-/etc/os-release}" && echo "${ID-} ${ID_LIKE-}") || ids=
	awk -v ids="$ids" -v wanted="$*" '
		/^#/ { next }
		!has_head++ {
			for (id = split(ids, list); id > 0; id--)
				for (at = 1; at <= NF; at++) if ($at == list[id]) column = at
		}
		column { name[$1] = $column }
		END {
			count = split(wanted, list)
			for (at = 1; at <= count; at++) printf " %s", list[at] in name ? name[list[at]] : list[at]
		}' "$top/tools/os/src/packages.txt"
}

if ! has apt-get; then
	# shellcheck disable=SC2086 # It is a list of words.
	[ -n "$fuse_only" ] || fail "the tests need Debian or Ubuntu; to build Wappa here, install$(
		translate $build fuse3) and run: cargo build --release"
	has fusermount3 || set -- "$@" fuse3
	has cc || set -- "$@" gcc
	[ -e /usr/include/stdlib.h ] || set -- "$@" libc6-dev
	[ $# -eq 0 ] || fail "install these packages, and try again:$(translate "$@")"
	exit 0
fi

# Debian 12 has promtool only in the server's package, whose installation would start a server. There
# the program alone is unpacked into the target directory.
promtool=${CARGO_TARGET_DIR:-$top/target}/suites/bin/promtool
lacks_promtool() { [ -z "$fuse_only" ] && ! has promtool && [ ! -x "$promtool" ]; }

installed=" $(dpkg-query --show --showformat '${db:Status-Status}:${Package} ')"
set --
for package in $wanted; do
	case $installed in
	*" installed:$package "*) ;;
	*) set -- "$@" "$package" ;;
	esac
done
[ $# -gt 0 ] || lacks_promtool || exit 0

sudo=
if [ "$(id -u)" -ne 0 ]; then
	has sudo || fail "there is no sudo; run this as root: $0 ${fuse_only:+--fuse}"
	sudo=sudo
fi
apt() { $sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120 "$@"; }

# An unrelated source that is down fails the update, and need not stop the installation.
apt update || true
if lacks_promtool && apt-cache pkgnames promtool | grep -qx promtool; then set -- "$@" promtool; fi
if [ $# -gt 0 ]; then
	echo "install-deps: installing $*" >&2
	apt install --no-install-recommends "$@" || fail "apt could not install $*; see its message above"
fi
if lacks_promtool; then
	echo "install-deps: unpacking promtool" >&2
	work=$(mktemp -d)
	trap 'rm -r "$work"' EXIT
	(cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download prometheus) ||
		fail "apt could not download prometheus; see its message above"
	dpkg-deb --extract "$work"/*.deb "$work"
	install -D "$work/usr/bin/promtool" "$promtool"
fi
