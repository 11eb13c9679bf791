#!/bin/bash
# stateless.sh [COUNT]: file systems on a directory or an archive survive kills and upgrades.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh
# shellcheck source=tests/suites/restarts.sh
source tests/suites/restarts.sh
count=${1:-10} servers=$(dirname "$LAB") top=$PWD
install_crates
PATH=$target/suites/bin:$PATH
enter_scratch
export XDG_STATE_HOME=$SCRATCH/state
(umask 077 && head -c 32 /dev/urandom >key)

for subject in dirfs "dirfs --host direct" dirfs-prov "$servers/cryptdirfs -o keyfile=key"; do
    step "$subject: $count kills and upgrades"
    read -ra words <<<"$subject"
    mkdir back
    wappa mount back mnt --fs "${words[@]}"
    disturb "$count" "${words[0]}" change_names keep_files_open exercise_file
    rm mnt/fsx
    same "what is left" "$(ls -A mnt)" ""
    wappa umount mnt
    rm -r back
done

step "zipfs: $count kills and upgrades"
pack_zip "$top"
wappa mount tree.zip mnt --fs "$servers/zipfs"
disturb "$count" "$servers/zipfs" compare_tree
wappa umount mnt
wappa mount tree.zip mnt --fs "$servers/zipfs" --host direct
wappa run -- diff -r --no-dereference tree mnt
wappa umount mnt
