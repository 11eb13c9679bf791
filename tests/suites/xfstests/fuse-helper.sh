#!/bin/sh
# Is mount.TYPE, mkfs.TYPE and fsck.TYPE in the guest, for the type that a FUSE mount shows.
case ${0##*/} in
mkfs.*) exec wappa mkfs "$@" ;;
fsck.*) exec wappa fsck "$@" ;;
esac
case ,$4, in
# Through the new mount calls, mount(8) repeats options that FUSE refuses in a remount.
*,remount,*) LIBMOUNT_FORCE_MOUNT2=always exec mount --internal-only "$@" ;;
esac
case $0 in
*.dirfs) exec wappa mount --fs dirfs "$@" ;;
esac
# A device that is mounted has its server, and the kernel shares that with a second mount.
! findmnt --source "$1" >/dev/null || exec mount --internal-only --types "${0##*/mount.}" "$@"
exec wappa mount "$@"
