#!/bin/sh
# Has udev find the volumes that are there already.
set -e
if [ "$1" = configure ] && [ -z "$2" ] && [ -S /run/udev/control ]; then
	udevadm control --reload || true
	udevadm trigger --subsystem-match=block || true
fi
