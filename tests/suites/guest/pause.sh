#!/bin/bash
# The pause of a mount's first recovery and of later ones, while a program makes and deletes small files.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

# work FILES...: makes so many files, of which the newest 2000 stay, and then has a call panic. It
# prints each pause in microseconds.
work() {
    # shellcheck disable=SC2016
    perl -e '
        sub panic_every { open my $file, ">", "/sys/module/wappa/parameters/panic_every"; print $file @_ }
        $status = shift;
        for $files (@ARGV) {
            for (1 .. $files) {
                open my $file, ">", "/mnt/" . ++$made or die $!;
                unlink "/mnt/" . ($made - 2000) or die $! if $made > 2000;
            }
            panic_every 1;
            -e "/mnt/missing-$made";
            panic_every 0;
            open my $file, "<", $status or die $!;
            print map { /^last_recovery_us=(\d+)/ ? " $1" : () } <$file>;
        }' "/sys/fs/wappa/$(mountpoint -d /mnt)/status" "$@"
}

# While the CPU waits for a real disk, this clock jumps.
modprobe brd rd_nr=1 rd_size=1048576
for files in 0 1000 4000 8000 12000; do
    wappa mkfs /dev/ram0 --force >/dev/null
    mount -t wappafs /dev/ram0 /mnt
    echo "after $files files, and after 700 more each time, in us:$(work $files 700 700 700)"
    (($(kernel_status /mnt recoveries) >= 4)) || fail "a panic is missing"
    umount /mnt
    wappa fsck /dev/ram0 >/dev/null
done
