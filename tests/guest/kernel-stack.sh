#!/bin/bash
# The deepest stack that a thread has when it runs wappafs: below overlayfs, above two layers of
# device mapper, and with little memory, so that reclaim comes on top.
# vm: --memory 520M
# kernels: stable
# soak-kernels: latest
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

# Of the 16 KiB, a quarter must be left for drivers that are not tried here.
LIMIT_BYTES=$((12 << 10))

modprobe wappa measure_stack=1
dmsetup create --noudevsync lower --table "0 1048576 linear /dev/vda 0"
dmsetup mknodes
dmsetup create --noudevsync upper --table "0 1048576 linear /dev/mapper/lower 0"
dmsetup mknodes
wappa mkfs /dev/mapper/upper >/dev/null

for mode in ordered cow; do
    mount -t wappafs -o data=$mode /dev/mapper/upper /mnt
    mkdir -p /mnt/{lower,upper,work}
    cp -r /usr/include/linux/net* /mnt/lower
    setfacl -d -m u:1000:rw /mnt/lower/netfilter
    mount -t overlay -o lowerdir=/mnt/lower,upperdir=/mnt/upper,workdir=/mnt/work none /srv
    drop_caches
    chmod -R go-r /srv/netfilter
    xfs_io -f -c "pwrite -q -b 1m 0 150m" -c fsync -c "fpunch 5000 1m" -c "mmap -rw 0 2m" \
        -c "mwrite 0 2m" -c "msync -s 0 2m" -c munmap -c "truncate 77777" /srv/large
    xfs_io -f -d -s -c "pwrite -q 512 64k" /srv/large
    drop_caches
    mv /srv/large /srv/net.h
    rm -r /srv/*
    umount /srv
    # A shutdown leaves the next mount a log to replay.
    xfs_io -x -c "shutdown -f" /mnt
    umount /mnt
    mount -t wappafs /dev/mapper/upper /mnt
    find /mnt -mindepth 1 -delete
    umount /mnt
done

deepest=$(</sys/module/wappa/parameters/deepest_stack)
echo "the deepest stack had $deepest bytes"
((deepest > 2048 && deepest <= LIMIT_BYTES)) || fail "that is not within $LIMIT_BYTES"
