#!/bin/sh
# Runs in the Debian tree: root.sh ARCH PACKAGE... leaves root.img in /mnt, for another architecture.
#
# Its programs cannot run here, and so neither can its installation scripts. What those would have
# made is taken from the tree, which has the same packages.
set -eu
enter_work_dir
use_packages_of "$1"
shift
extract_missing '?essential' "$@"
rm -r files/usr/share/doc files/usr/share/locale files/usr/share/man
cp --archive --update=none /etc files
rm files/etc/ld.so.cache
find /usr/bin /usr/sbin -lname '/etc/alternatives/*' -exec cp --archive --parents -t files {} +
mkdir -p files/media files/mnt files/opt files/srv files/usr/local/bin
pack files /mnt/root.img
