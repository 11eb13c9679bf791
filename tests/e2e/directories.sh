#!/bin/bash
# dirfs, dirfs-prov and cryptfs over a directory in user space, with pjdfstest and fsx.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh
# shellcheck source=tests/suites/directory.sh
source tests/suites/directory.sh
# shellcheck source=tests/suites/restarts.sh
source tests/suites/restarts.sh
if ((EUID != 0)); then echo "it needs root" && exit 77; fi
suites=$PWD/tests/suites
install_crates
PATH=$target/suites/bin:$PATH
chmod a+rx "$SCRATCH"
enter_scratch

check_dirfs fuse
check_cryptdirfs fuse "$(dirname "$LAB")/cryptdirfs"

step "each append counts once, though the server is killed"
mkdir back
wappa mount back mnt --fs dirfs
append_lines() {
    rm -f mnt/lines
    perl -e 'open F, ">>", "mnt/lines" or die; syswrite F, "$_\n" or die for 1 .. 500'
    seq 500 | cmp - back/lines
}
if [[ $(status_of standby_pid) ]]; then (disturb 50 dirfs append_lines); fi
wappa umount mnt

step "RWF_NOAPPEND"
wappa mount back mnt --fs dirfs
if [[ $(uname -m) == x86_64 ]]; then pwritev2=328; else pwritev2=287; fi
perl -e 'open F, ">>", "mnt/placed" and syswrite F, "old" or die "$!";
    my $vector = pack "p Q", "new", 3;
    syscall(0 + shift, fileno F, $vector, 1, 0, 0, 0x20) == 3 or exit !$!{EOPNOTSUPP};
    open G, "<", "back/placed" and <G> eq "new" or die "it was appended"' $pwritev2
wappa umount mnt

step "a direct client sees what others change"
wappa mount back mnt --fs dirfs --host direct
# shellcheck disable=SC2016 # Perl expands them.
timeout 60 wappa run -- perl -e 'for $size (1 .. 3) {
    stat "mnt/grows" for 1 .. 100;
    open F, ">>", "back/grows" and syswrite F, "x" or die;
    select undef, undef, undef, 0.01 until -s "mnt/grows" == $size }'

step "appends on a direct mount, with and without the library"
check_appends env
check_appends wappa run --
wappa umount mnt

for host in fuse direct; do
    step "dirfs on $host: pjdfstest and fsx"
    wappa mount back mnt --fs dirfs --host $host
    if [[ $host == direct ]]; then runner=(wappa run --); else runner=(); fi
    "${runner[@]}" pjdfstest -c "$suites/pjdfstest.toml" --path "$SCRATCH/mnt" --secondary-fs "$SCRATCH" | grep -v " ok$"
    "${runner[@]}" fsx -N 2000 -S 1 -f "$suites/fsx.toml" -P . mnt/fsx
    wappa umount mnt
done
