#!/bin/sh
# Runs in the Debian tree: layer.sh PACKAGE... leaves layer.img in /mnt, with the files of these
# packages and of whatever they need that the tree lacks. The tree stays as it is.
set -eu
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT
mkdir -p archives/partial files
apt() { apt-get -o APT::Sandbox::User=root -o "Dir::Cache::archives=$PWD/archives" "$@"; }

apt update --error-on=any
apt install --yes --download-only --no-install-recommends --no-upgrade -- "$@"
find archives -name '*.deb' -print0 | xargs -0 -I{} dpkg-deb --extract {} files
pack files /mnt/layer.img
