#!/bin/sh
set -e
trees="@TREES@"
[ "$1" = configure ] || exit 0
for tree in $trees; do
	/usr/lib/dkms/common.postinst "$tree" @VERSION@ "" "" "$2"
done
