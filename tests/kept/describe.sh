#!/bin/bash
# Prints all that a copy must keep of the current directory.
export LC_ALL=C
find . -print0 | sort -z | while IFS= read -r -d '' path; do
    printf '%q %s\n' "$path" "$(stat -c '%f %u:%g %t,%T %.9Y' "$path")"
    [[ -d $path ]] || stat -c '  %h links, %s bytes' "$path"
    if [[ -L $path ]]; then
        echo "  target $(readlink "$path" | cksum)"
    elif [[ -f $path ]]; then
        echo "  data $(cksum <"$path")"
    fi
    getfattr -h -d -m '^(user|trusted|system.posix)' -e hex "$path" | sed '/^#/d; /^$/d' | sort |
        while IFS= read -r xattr; do echo "  ${xattr%%=*} $(cksum <<<"$xattr")"; done
done
