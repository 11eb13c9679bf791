#!/bin/bash
# posix.sh FSX_OPERATIONS FS:HOST...: pjdfstest, and then fsx.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=tests/suites/guest/lib.sh
source tests/suites/guest/lib.sh
install_program suites/bin/pjdfstest
install_program suites/bin/fsx
# Through the new mount calls, mount(8) repeats options that FUSE refuses in a remount.
export LIBMOUNT_FORCE_MOUNT2=always
{ cat tests/suites/pjdfstest.toml && echo "allow_remount = true"; } >/tmp/remounting.toml

# Some cases leave a file open for writing, so those that remount read-only get their own process.
run_pjdfstest() {
    pjdfstest -c tests/suites/pjdfstest.toml --path /mnt --secondary-fs /tmp | grep -v " ok$"
    pjdfstest -c /tmp/remounting.toml --path /mnt erofs | grep -v " ok$"
}

new_directory() {
    # Or else mount(8) gives a remount to libfuse's helper, which takes the type for a program.
    printf '#!/bin/sh\nexec mount --internal-only "$@"\n' | install /dev/stdin "/usr/sbin/mount.fuse.$FS"
    mkfs.ext4 -qF "$disk"
    mount -m "$disk" /tmp/backing
    wappa mount /tmp/backing /mnt --host "$host" --fs "$FS"
}

end_directory() {
    wappa umount /mnt
    umount /tmp/backing
    fsck.ext4 -fn "$disk"
}

for subject in "${@:2}"; do
    FS=${subject%:*} host=${subject#*:}
    if [[ $FS == dirfs* ]]; then new_directory; else new_volume; fi
    step "$subject: pjdfstest"
    run_pjdfstest
    step "$subject: fsx, $1 operations"
    run_fsx "$1" /mnt/fsx
    if [[ $FS == dirfs* ]]; then end_directory; else end_volume; fi
done
