#!/bin/bash
# upgrades.sh [ON_THE_SERVER IN_THE_KERNEL]: upgrades between two versions, under load.
# kernels: latest
# races: yes
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

install_crates
pack_project "$("$LAB" sample-source)"

step "the server"
mnt=$SCRATCH/mnt
mkdir "$mnt"
wappa mkfs "$SCRATCH/disk" --size 1G
empty=$(wappa fsck "$SCRATCH/disk")
wappa mount "$SCRATCH/disk" "$mnt"
process() { echo "/proc/$(wappa status "$mnt" | awk -v key="$1_pid" '$1 == key { print $2 }')"; }
resident_kib() { awk '$1 == "RssAnon:" { print $2 }' "$(process "$1")/status"; }
descriptors() { find "$(process supervisor)/fd" "$(process server)/fd" -lname '/*' | wc -l; }
holders() { find /proc/[0-9]*/fd -lname "$SCRATCH/disk" -printf '%h\n' 2>/dev/null | sort -u || true; }
has_four_processes() { [[ $(holders | wc -l) == 4 ]]; }

wappa upgrade "$mnt" --to wappafs
supervisor_kib=$(resident_kib supervisor) descriptors=$(descriptors)
PATH=$target/suites/bin:$PATH bash tests/suites/upgrade-load.sh "$mnt" "${1:-100}" \
    "$target"/debug/examples/tally-v{1,2}
eventually has_four_processes
# A new supervisor closes those that the command had inherited.
(($(descriptors) <= descriptors)) || fail "$descriptors descriptors have become $(descriptors)"
# The op log is the one that is gigabytes long.
pages_kib=$(find -L "$(process server)/fd" -type f -links 0 -size -1024M -printf '%k\n' | awk '{ sum += $1 } END { print sum }')
echo "the supervisor has grown from $supervisor_kib to $(resident_kib supervisor) KiB; the pages take $pages_kib"
(($(resident_kib supervisor) <= supervisor_kib + 512 && pages_kib < 8 << 10)) || fail "that is too much"
wappa umount "$mnt"
same "fsck" "$(wappa fsck "$SCRATCH/disk")" "$empty"

in_guest --kernel "$KERNEL" --fs examples/tally/v1 --fs examples/tally/v2 --append slab_debug=FU,kmalloc-* \
    -- upgrades "${2:-6}"
