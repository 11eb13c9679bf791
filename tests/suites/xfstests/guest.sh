#!/bin/bash
# Runs xfstests in the guest, one test for each line of standard input:
#
#     guest.sh SUBJECT SNAPSHOT SECONDS
#
# It prints "ready" once, and then for each test's number that it reads one verdict: "pass", or
# "notrun", "fail" or "timeout" and the reason. It ends after a failure, so that one test's wreckage
# cannot fail the next. The logs of a failure go to the current directory.
#
# It judges as the suite's own `check` does, which starts hundreds of processes around each test.
# An emulator needs longer for those than for most of the tests.
: "${WAPPA_VM:?this script formats /dev/vda, so it runs only in the guest}"
subject=$1 snapshot=$2 seconds=$3 logs=$PWD

KERNEL_FAULT='kernel BUG at|WARNING:|\bBUG:|Oops:|general protection fault|UBSAN:|oom-kill'
KERNEL_FAULT+='|INFO: task |VFS: Busy inodes'

export TEST_DEV=/dev/vda TEST_DIR=/mnt/test SCRATCH_DEV=/dev/vdb SCRATCH_MNT=/mnt/scratch
export LOGWRITES_DEV=/dev/vdc RESULT_BASE=/xfstests/results RESULT_DIR=/xfstests/results/generic

# To the suite a FUSE mount is one more disk file system, so it is formatted and checked as well.
install_fuse_helpers() {
    local helper
    for helper in mount mkfs fsck; do
        install "$snapshot/fuse-helper.sh" "/usr/sbin/$helper.$FSTYP" || return
    done
    # What mount(8) tries when it is given no type.
    echo "$FSTYP" >/etc/filesystems
}

# A directory on each disk takes the disk's place. The suite knows overlayfs, and is told to treat
# dirfs as it treats 9p, which has no device either.
use_directories() {
    local disk
    for disk in vda vdb; do
        mkfs.ext4 -qF -E lazy_journal_init /dev/$disk && mkdir -p /backing/$disk &&
            mount -o noinit_itable /dev/$disk /backing/$disk && mkdir /backing/$disk/dir || return
    done
    TEST_DEV=/backing/vda/dir SCRATCH_DEV=/backing/vdb/dir
    unset LOGWRITES_DEV
    [ "$subject" != overlay ] || return 0
    sed -i "s/\b9p\b/$FSTYP/" common/config common/rc
    # umount(8) takes a directory on ext4 for a mount point, and never for a source.
    sed -Ei 's/(_unmount .SCRATCH)_DEV/\1_MNT/; s/(_unmount .TEST)_DEV/\1_DIR/' common/rc
    echo '_require_names_are_bytes() { true; }' >>common/rc
}

mount_test() {
    local options=defaults
    if [ "$subject" = overlay ]; then
        mkdir -p "$TEST_DEV"/ovl-{lower,upper,work}
        options=lowerdir=$TEST_DEV/ovl-lower,upperdir=$TEST_DEV/ovl-upper,workdir=$TEST_DEV/ovl-work
    fi
    mount -t "$FSTYP" -o "$options" $TEST_DEV $TEST_DIR
}

wipe_scratch() {
    if [ -b $SCRATCH_DEV ]; then
        wipefs --all --quiet $SCRATCH_DEV
    else
        rm -rf $SCRATCH_DEV && mkdir $SCRATCH_DEV
    fi
}

set_up() {
    local user
    mkdir -p /xfstests $TEST_DIR $SCRATCH_MNT && mount -t tmpfs -o mode=755 tmpfs /xfstests &&
        cd /xfstests && tar xf "$snapshot/suite.tar" && mkdir -p $RESULT_DIR || return
    for user in fsgqa fsgqa2 123456-fsgqa; do
        useradd --badname --create-home --user-group --shell /bin/bash $user || return
    done
    # The guest has no udev to load the driver for scsi_debug's disks.
    modprobe sd_mod || return
    case $subject in
    kernel) export FSTYP=wappafs && modprobe wappafs ;;
    fuse) export FSTYP=fuseblk.wappafs && install_fuse_helpers ;;
    ext4) export FSTYP=ext4 ;;
    dirfs) export FSTYP=dirfs && modprobe dirfs && use_directories ;;
    dirfs-fuse) export FSTYP=fuse.dirfs && install_fuse_helpers && use_directories ;;
    overlay) export FSTYP=overlay && modprobe overlay && use_directories ;;
    esac || return

    # The configuration is the same for every test: work it out once, and leave its functions.
    export here=$PWD MSGVERB=text:action QA_CHECK_FS=true
    bash -c '. common/exit && . common/config && export -p && declare -f >common/config' >settings ||
        return
    # shellcheck source=/dev/null
    . <(sed 's/^declare -x/export/' settings)
    export XFS_IO_PROG="$XFS_IO_PROG -i" UDEV_SETTLE_PROG=true DM_DISABLE_UDEV=1
    echo 'init_rc() { :; }' >>common/rc
    if [ "$subject" = ext4 ]; then
        export MKFS_OPTIONS=-q
    elif [ -b $TEST_DEV ]; then
        export MKFS_OPTIONS=--force FSCK_OPTIONS=
        cat "$snapshot/wappafs.sh" >>common/rc
    fi
    if [ -b $TEST_DEV ]; then
        wipefs --all --quiet $TEST_DEV && "mkfs.$FSTYP" "$MKFS_OPTIONS" $TEST_DEV || return
    fi
    mount_test && mkfifo /run/never
}

# end VERDICT REASON keeps the evidence, and ends this guest.
end() {
    dmesg >>"$RESULT_DIR/$test.dmesg"
    diff -u "tests/generic/$test.out" "$RESULT_DIR/$test.out" >"$RESULT_DIR/$test.diff"
    cp "$RESULT_DIR/$test".* "$logs"
    echo "$*"
    exit 0
}

watch_the_clock() {
    read -r -t "$seconds" <>/run/never
    ps -eLo pid,stat,time,wchan:30,args >"$RESULT_DIR/$test.ps"
    echo w >/proc/sysrq-trigger
    end timeout "no end after $seconds s"
}

# unmount DEVICE removes every mount of it. Linux 7.3 can hold a file for a moment after the last
# process that mapped it has ended, on ext4 too.
unmount() {
    local mounts pause
    for pause in 1 1 3 0; do
        read -r -d '' mounts </proc/mounts
        [[ $mounts == *$'\n'"$1 "* ]] || return 0
        ! umount --all-targets "$1" 2>>"$RESULT_DIR/$test.full" || return 0
        sleep $pause
    done
    end fail "$1 cannot be unmounted"
}

# check_volume DEVICE test|scratch runs fsck if the test asked for it.
check_volume() {
    unmount "$1"
    [[ -b $1 && -e $RESULT_DIR/require_$2 ]] || return 0
    # shellcheck disable=SC2086 # The options are a list of words.
    "fsck.$FSTYP" $FSCK_OPTIONS "$1" >"$RESULT_DIR/$test.fsck" 2>&1 ||
        end fail "fsck finds the $2 volume damaged"
}

check_kernel_log() {
    local log=$RESULT_DIR/$test.dmesg expected=$RESULT_DIR/dmesg_filter fault
    dmesg --read-clear >"$log"
    [ -e $RESULT_DIR/check_dmesg ] || return 0
    : >>$expected
    ! fault=$(grep -Evf $expected "$log" | grep -Em1 "$KERNEL_FAULT") ||
        end fail "the kernel logged: ${fault#*] }"
}

run_test() {
    local status output reason
    rm -rf "${RESULT_DIR:?}"/{*,.[!.]*} core core.*
    : >$RESULT_DIR/check_dmesg
    printf -v date_time '%(%F %T)T'
    export date_time seqnum=generic/$test
    echo "run fstests $seqnum at $date_time" >/dev/kmsg
    echo 1 >/sys/kernel/debug/clear_warn_once
    wipe_scratch

    "./tests/$seqnum" </dev/null >"$RESULT_DIR/$test.out" 2>&1
    status=$?

    if [ -e "$RESULT_DIR/$test.notrun" ]; then
        unmount $SCRATCH_DEV
        check_kernel_log
        read -r reason <"$RESULT_DIR/$test.notrun"
        mountpoint -q $TEST_DIR || mount_test || end fail "cannot mount again"
        echo "notrun $reason"
        return
    fi
    check_volume $SCRATCH_DEV scratch
    check_volume $TEST_DEV test
    check_kernel_log
    ! compgen -G 'core*' >/dev/null || end fail "a program dumped core"
    [ $status = 0 ] || end fail "exit status $status"
    # Old versions of coreutils quoted `thus', and the suite allows for that.
    output=$RESULT_DIR/$test.out
    tr '`' "'" <"$output" | cmp -s - "tests/$seqnum.out" || end fail "the output differs"
    mount_test || end fail "the test volume cannot be mounted again"
    echo pass
}

set_up >&2 || exit
echo ready
while read -r test; do
    watch_the_clock &
    watcher=$!
    run_test
    kill $watcher
done
