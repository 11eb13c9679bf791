#!/bin/bash
# dirfs, dirfs-prov and cryptfs over a directory in user space, with pjdfstest and fsx.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh
# shellcheck source=tests/suites/directory.sh
source tests/suites/directory.sh
if ((EUID != 0)); then echo "it needs root" && exit 77; fi
suites=$PWD/tests/suites
install_crates
PATH=$target/suites/bin:$PATH
chmod a+rx "$SCRATCH"
enter_scratch

check_dirfs fuse
check_cryptdirfs fuse "$(dirname "$LAB")/cryptdirfs"

step "a direct client sees what others change"
mkdir back
wappa mount back mnt --fs dirfs --host direct
# shellcheck disable=SC2016 # Perl expands them.
timeout 60 wappa run -- perl -e 'for $size (1 .. 3) {
    stat "mnt/grows" for 1 .. 100;
    open F, ">>", "back/grows" and syswrite F, "x" or die;
    select undef, undef, undef, 0.01 until -s "mnt/grows" == $size }'
wappa umount mnt

for host in fuse direct; do
    step "dirfs on $host: pjdfstest and fsx"
    wappa mount back mnt --fs dirfs --host $host
    if [[ $host == direct ]]; then runner=(wappa run --); else runner=(); fi
    "${runner[@]}" pjdfstest -c "$suites/pjdfstest.toml" --path "$SCRATCH/mnt" --secondary-fs "$SCRATCH" | grep -v " ok$"
    "${runner[@]}" fsx -N 2000 -S 1 -f "$suites/fsx.toml" -P . mnt/fsx
    wappa umount mnt
done
