# shellcheck shell=sh
# Functions for the scripts that download packages. The lab puts this text before each of those.

apt() { DEBIAN_FRONTEND=noninteractive apt-get -o APT::Sandbox::User=root "$@"; }

# The directory is gone when the script ends.
enter_work_dir() {
	cd "$(mktemp -d)" || exit
	trap 'rm -r "$PWD"' EXIT
	mkdir -p archives/partial files
}

# use_packages_of ARCH: for an architecture that is not the tree's, apt starts with nothing installed.
use_packages_of() {
	if [ "$1" != "$(dpkg --print-architecture)" ]; then
		mkdir -p apt/lists/partial
		cat >apt/config <<-CONFIG
			APT::Architecture "$1";
			APT::Architectures { "$1"; };
			Dir::Cache "$PWD/apt";
			Dir::State "$PWD/apt";
			Dir::State::status "/dev/null";
		CONFIG
		export APT_CONFIG="$PWD/apt/config"
	fi
	apt update --error-on=any
}

# extract_missing PACKAGE... puts in `files` those packages, and what they need, unless it is installed.
extract_missing() {
	apt -o "Dir::Cache::archives=$PWD/archives" install --yes --download-only --no-install-recommends \
		--no-upgrade -- "$@"
	find archives -name '*.deb' -print0 | xargs -0 -I{} dpkg-deb --extract {} files
}
