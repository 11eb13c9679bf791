#!/bin/bash
# A systemd generator. systemd gives fsck(8) a device and no type. Without blkid's help that finds no
# line of fstab that has a UUID= or a LABEL=, and runs the checker of ext2. So the check of each such
# volume gets an fstab of its own, which names the link in /dev/disk.
set -euo pipefail
export LC_ALL=C
units=$1

# link_name TEXT: as udev spells it.
link_name() {
    local at byte
    for ((at = 0; at < ${#1}; at++)); do
        byte=${1:at:1}
        case $byte in
        [-#+.:=@_[:alnum:]] | [![:ascii:]]) printf %s "$byte" ;;
        *) printf '\\x%02x' "'$byte" ;;
        esac
    done
}

while read -r type source; do
    [[ $(printf %b "$source") =~ ^(UUID|LABEL)=(.+)$ ]] || continue
    tag=${BASH_REMATCH[1],,} value=${BASH_REMATCH[2]}
    [[ $value != \"*\" && $value != \'*\' ]] || value=${value:1:-1}
    device=/dev/disk/by-$tag/$(link_name "$value")
    settings=$units/$(systemd-escape --path --template=systemd-fsck@.service "$device").d
    # The unit's name has backslashes, which a setting would take for escapes.
    table=$(mktemp "$units/wappa-fstab.XXXXXX")
    printf '%s none %s defaults 0 2\n' "$device" "$type" >"$table"
    mkdir --parents "$settings"
    printf '%s\n' '[Service]' "Environment=FSTAB_FILE=$table" >"$settings/wappa.conf"
done < <(findmnt --fstab --types wappafs,wappafs-prov --raw --noheadings --output FSTYPE,SOURCE)
