#!/bin/sh
# Modules that are loaded stay so, and their mounts go on.
set -e
trees="@TREES@"
[ "$1" != failed-upgrade ] || exit 0
for tree in $trees; do
	[ ! -d "/var/lib/dkms/$tree/@VERSION@" ] || dkms remove -m "$tree" -v @VERSION@ --all
done
