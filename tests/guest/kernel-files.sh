#!/bin/bash
# What programs expect of files on the kernel host: on the mapped path and on the streamed one.
# kernels: latest
# soak-kernels: stable
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
. tests/guest/lib.sh

disk=/tmp/disk memory=/tmp/memory model=/tmp/model
mkdir "$disk" "$memory"
EIO="Input/output error"

as_user() { setpriv --reuid 1000 --regid 1000 --clear-groups "$@"; }
calls() { kernel_status "$1" counter.host_calls; }
sectors_written() { awk '{ print $7 }' /sys/block/vda/stat; }
has_free_blocks() { (($(stat -f -c %f "$1") >= $2)); }

# alike DIR COMMAND...: xfs_io's commands must leave the same bytes as on tmpfs, cached or not.
# In them, `file 0` is cached, and `file 1` is direct.
alike() {
    local file=$1/alike commands=() command
    for command in "${@:2}"; do commands+=(-C "$command"); done
    rm -f "$file" "$model"
    xfs_io -f -C "open -d $file" -C "file 0" "${commands[@]}" "$file" >/dev/null
    xfs_io -f -C "open $model" -C "file 0" "${commands[@]/#fzero/fpunch}" "$model" >/dev/null
    cmp "$file" "$model"
    drop_caches
    cmp "$file" "$model"
}

check_data() {
    local dir=$1
    step "$dir: sizes, holes and mappings"
    alike "$dir" "pwrite -S 1 0 10000" fsync "truncate 5000" "truncate 7000" "truncate 300" \
        "fadvise -d 0 1m" "pwrite -S 2 9000 200k" "fpunch 10000 9000" "fzero 30001 50000" \
        "falloc 300k 10k" "falloc -k 400k 100k" "pwrite -S 3 450k 100" "truncate 440k" \
        "truncate 460001" "mmap -rw 0 452k" "mwrite -S 4 100 20000" "mwrite -S 5 460000 1" \
        munmap "pwrite -S 6 470000 1"
    xfs_io -f -c "truncate 10" -c "mmap -rw 0 4k" -c "mwrite -S 1 10 50" -c "truncate 100" "$dir/scribbled"
    cmp -n 100 "$dir/scribbled" /dev/zero
    step "$dir: direct writes, whole and in part"
    alike "$dir" "pwrite -S 1 0 100" "file 1" "pwrite -S 2 8k 64k" "pwrite -S 3 8704 512" \
        "pwrite -S 4 100k 512" "pwrite -S 5 80k 1k" "pwrite -S 6 88k 4k" "pwrite -S 7 71k 2k"
    same "direct read" "$(dd if="$dir/alike" iflag=direct bs=64k status=none | cksum)" "$(cksum <"$model")"

    step "$dir: cached data counts as data"
    same "seeking" "$(xfs_io -f -c "pwrite -q 1m 4k" -c "truncate 2m" -c "pwrite -q 64k 4k" \
        -c "seek -a -r 0" "$dir/sparse" | xargs)" \
        "Whence Result HOLE 0 DATA 65536 HOLE 69632 DATA 1048576 HOLE 1052672"
    head -c 100K /dev/zero >"$dir/fresh"
    (($(stat -c %b "$dir/fresh") >= 200)) || fail "st_blocks misses cached data"
    xfs_io -f -c "copy_range $dir/alike" "$dir/copy"
    cmp "$dir/copy" "$model"
    local copy="copy_range /proc/self/fd/3"
    alike "$dir" "pwrite -S 1 0 10000" "pwrite -S 2 1m 1" "$copy -s 100k -d 100 -l 5000" \
        "pwrite -S 3 20k 3" "$copy -s 19k -d 1m -l 8k" "$copy -s 0 -d 2m -l 99"
}

check_names() {
    local dir=$1
    step "$dir: names and times"
    mkdir -p "$dir/a/sub" "$dir/b"
    echo file >"$dir/b/file"
    mv --exchange -T "$dir/a/sub" "$dir/b/file"
    ln -s a/sub "$dir/link"
    xfs_io -T -c "pwrite -q 0 5" -c "flink $dir/named" "$dir"
    touch "$dir"/b/{1..300}
    echo more >>"$dir/a/sub"
    touch -d "1901-02-03 04:05:06.7 UTC" "$dir/a/sub"
    describe() { stat -c "%n %h %s %y %z %w" "$dir"/{a,b,a/sub,named,link}; }
    local cached
    cached=$(describe)
    drop_caches
    same "attributes after eviction" "$(describe)" "$cached"
    same "links" "$(stat -c %h "$dir"/{a,b,named} | xargs)" "2 3 1"
    same "mtime" "$(TZ=UTC stat -c %y "$dir/a/sub")" "1901-02-03 04:05:06.700000000 +0000"
    same "through the link" "$(xargs <"$dir/link")" "file more"
    same "listing" "$(find "$dir/b" -mindepth 1 | sort -u | wc -l)" 301

    step "$dir: rights"
    mkdir "$dir/acl"
    setfacl -d -m u:1000:rw "$dir/acl"
    install -m 4666 /dev/null "$dir/setuid"
    : >"$dir/acl/file"
    setcap cap_net_raw+ep "$dir/acl/file"
    setfattr -n trusted.hidden -v 1 "$dir/acl/file"
    drop_caches
    as_user tee "$dir/acl/file" "$dir/setuid" <<<data >/dev/null
    same "setuid after a write" "$(stat -c %a "$dir/setuid")" 666
    same "attributes after a write" "$(as_user getfattr --absolute-names -m - "$dir/acl/file" | sed 1d)" \
        system.posix_acl_access
    chattr +i "$dir/setuid"
    drop_caches
    refused "not permitted" rm -f "$dir/setuid"
    chattr -i "$dir/setuid"
}

wappa mkfs /dev/vda >/dev/null
mount -t wappafs /dev/vda "$disk"
mount -t memfs none "$memory"
for dir in "$disk" "$memory"; do
    check_data "$dir"
    check_names "$dir"
done

step "copy_file_range reaches memfs, which keeps holes, and stays within one mount"
xfs_io -f -c "pwrite -q 4m 4k" "$memory/holey"
xfs_io -f -c "copy_range $memory/holey" "$memory/holey-copy"
cmp "$memory"/holey{,-copy}
same "blocks of the copy" "$(stat -c %b "$memory/holey-copy")" 8
# xfs_io reports this failure, but not in its status.
[[ $(xfs_io -f -c "copy_range $memory/holey" "$disk/holey-copy" 2>&1) == *cross-device* ]] ||
    fail "a copy between two mounts was not refused"

step "cached stat stays out of Rust, and repeated direct I/O enters it only for checksums"
xfs_io -f -d -c "pwrite -q -b 1m 0 1m" "$disk/direct"
stat "$disk/direct" "$disk/absent" &>/dev/null || true
before=$(calls "$disk")
# shellcheck disable=SC2046 # The paths have no spaces.
stat $(printf "$disk/direct $disk/absent %.0s" {1..100}) &>/dev/null || true
xfs_io -d -c "pread -q 0 1m" -c "pwrite -q 0 1m" "$disk/direct"
# Each of the 256 blocks takes one call to be read, and two to be overwritten.
(($(calls "$disk") - before < 3 * 256 + 30)) || fail "$(($(calls "$disk") - before)) calls"

step "stale bytes past the end stay hidden"
xfs_io -f -c "pwrite -q -S 1 0 4k" -c fsync -c "truncate 10" "$disk/tail"
drop_caches
[[ $(xfs_io -c "mmap -r 0 4k" -c "mread -v 8 4" "$disk/tail") == *"01 01 00 00"* ]] || fail "mapped"
[[ $(filefrag -v "$disk/direct") == *"1 extent found"* ]] || fail "FIEMAP"

step "idmapped mounts, and whiteouts for overlayfs"
mkdir "$disk"/{lower,upper,work} /tmp/view
mount --bind -o X-mount.idmap=b:0:1000:1 "$disk" /tmp/view
as_user touch /tmp/view/lower/file
same "owner" "$(stat -c %u "$disk/lower/file")" 0
umount /tmp/view
mount -t overlay -o "lowerdir=$disk/lower,upperdir=$disk/upper,workdir=$disk/work" none /tmp/view
mv /tmp/view/{file,moved}
umount /tmp/view
same "whiteout" "$(stat -c "%F %t:%T" "$disk/upper/file")" "character special file 0:0"

step "freezing and remounting"
fsfreeze -f "$disk"
echo thawed >"$disk/frozen" &
before=$(sectors_written)
[[ ! -e $disk/frozen ]]
same "writes while frozen" "$(sectors_written)" "$before"
fsfreeze -u "$disk"
wait $!
refused "commit takes" mount -o remount,commit=soon "$disk"
mount -o remount,commit=600 "$disk"
mount -o remount,ro "$disk"
[[ $(findmnt -no OPTIONS "$disk") == ro,*commit=600* ]] || fail "options: $(findmnt "$disk")"
before=$(sectors_written)
umount "$disk"
mount -t wappafs -o ro,norecovery /dev/vda "$disk"
refused "add ro" mount -o remount,rw "$disk"
umount "$disk"
mount -t wappafs -o ro /dev/vda "$disk"
same "contents" "$(cat "$disk/frozen")" thawed
sync "$disk/frozen"
same "writes while read-only" "$(sectors_written)" "$before"

step "a shutdown keeps what was synced, by fsync or by a sync mount"
mount -o remount,rw,commit=600 "$disk"
xfs_io -f -c "pwrite -q -S 0x61 0 3" -c fsync "$disk/synced"
mount -o remount,sync "$disk"
mkdir "$disk/synchronous"
xfs_io -x -c shutdown "$disk"
refused "$EIO" cat "$disk/synced"
umount "$disk"
mount -t wappafs /dev/vda "$disk"
same "contents" "$(cat "$disk/synced")" aaa
[[ -d $disk/synchronous ]]
umount "$disk"
wappa fsck /dev/vda >/dev/null

step "a full disk fails the write, and gets its space back"
dmsetup create --noudevsync small --table "0 65536 linear /dev/vdb 0"
dmsetup mknodes
wappa mkfs /dev/mapper/small >/dev/null
mount -t wappafs /dev/mapper/small "$disk"
free=$(stat -f -c %f "$disk")
refused "No space left" dd if=/dev/zero of="$disk/full" bs=1M
sync "$disk/full"
rm "$disk/full"
sync
eventually has_free_blocks "$disk" $((free - 16))

step "a failed write reaches fsync"
xfs_io -f -c "pwrite -q 0 8k" -c fsync "$disk/doomed"
dmsetup load small --table "0 65536 error"
dmsetup resume --noudevsync --nolockfs small
refused "$EIO" xfs_io -c "pwrite -q 0 8k" -c fsync "$disk/doomed"
umount "$disk" "$memory"
dmsetup remove --noudevsync small

step "unloading"
rmmod wappafs memfs wappa
! logged "leaked" || fail "$(dmesg | grep leaked)"
