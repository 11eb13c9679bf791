#!/bin/sh
# Runs in the Debian tree: layer.sh ARCH PACKAGE... leaves layer.img in /mnt, with the files of these
# packages and of whatever they need that the tree lacks. The tree stays as it is.
set -eu
enter_work_dir
use_packages_of "$1"
shift
extract_missing "$@"
pack files /mnt/layer.img
