# shellcheck shell=bash
# What users do with subvolumes, on any host. It needs tests/guest/lib.sh, and a directory in $OUT.

# state DIR: all that a copy must keep, apart from the subvolumes in it.
state() {
    (
        cd "$1" || exit
        find . -name '.wappa-*' -o -type d -printf '%p %m %U %G\n' -o -printf '%p %y %m %U %G %n %s %T@ %l\n' | sort
        find . -type f -exec cksum {} + | sort
        find . -print0 | sort -z | xargs -0 getfattr -h -d -m '^(user|system)\.'
    )
}

alike() { diff <(state "$1") <(state "$2") || fail "$1 and $2 differ"; }
free_blocks() { sync -f . && stat -f -c %f .; }
has_free() { (($(free_blocks) >= $1)); }

fill() {
    mkdir -p a/b/c empty locked
    head -c 3000000 /dev/urandom >large
    echo small >a/small
    echo odd >$'odd \n\xff name'
    echo deep >a/b/c/deep
    echo kept >locked/file
    truncate -s 40M sparse
    echo end >>sparse
    ln a/small linked
    ln -s ../nowhere a/symlink
    mkfifo pipe
    setfattr -n user.colour -v red large
    setfacl -m "u:$UID:r" a/small
    chmod 444 locked/file
    chmod 555 locked
}

# Each kind of change, and renames that no order of plain renames can make.
change() {
    printf changed | dd of=large bs=1 seek=1000000 conv=notrunc status=none
    fallocate -p -o 2000000 -l 100000 large
    setfattr -x user.colour large
    mv a/b/c c
    mv a c/a
    rm pipe
    rmdir empty
    ln c/deep second
    echo new >added
    chmod u+w locked locked/file
    echo more >>locked/file
    chmod u-w locked locked/file
}

# check_copies: in an empty directory of the caller's.
check_copies() {
    local free
    free=$(free_blocks)
    wappa subvolume create work
    (cd work && fill)
    state work >"$OUT/first"
    exec 3>work/open
    echo unsynced >&3
    wappa subvolume snapshot work one
    echo later >&3
    exec 3>&-
    same "what was not synced" "$(<one/open)" unsynced
    rm work/open
    wappa subvolume delete one
    wappa subvolume snapshot work one
    wappa subvolume fork one fork
    alike work fork
    (($(free_blocks) > free - 1000)) || fail "the copies have taken space for their data"
    same "repeated inode numbers" "$(find . -links 1 -printf '%i\n' | sort | uniq -d)" ""
    refused "Read-only" sh -c 'echo x >>one/large'
    refused "Read-only" rm one/large

    (cd work && change)
    diff "$OUT/first" <(state one)
    diff "$OUT/first" <(state fork)
    same "the changes" "$(wappa subvolume diff one work | tr -s ' \n' ' ')" \
        "added added renamed a/b/c -> c renamed a -> c/a removed empty changed large changed locked/file removed pipe added second "
    wappa subvolume snapshot work work/two

    mkdir copies
    wappa subvolume send one >"$OUT/whole"
    wappa subvolume send work/two --since one >"$OUT/part"
    (($(stat -c %s "$OUT/part") < 30000)) || fail "the second stream repeats data"
    refused "receive that first" wappa subvolume receive copies <"$OUT/part"
    refused "cut short" wappa subvolume receive copies < <(head -c 2000000 "$OUT/whole")
    same "what failures have left" "$(ls -A copies)" ""
    cat "$OUT/whole" "$OUT/part" | wappa subvolume receive copies
    alike one copies/one
    alike work/two copies/two

    wappa subvolume restore work one
    alike work/two copies/two
    wappa subvolume delete work/two
    diff "$OUT/first" <(state work)

    wappa subvolume limit fork 8M
    refused "error writing 'fork/too-much': Disk quota" dd if=/dev/zero of=fork/too-much bs=64K count=200
    sync fork/too-much
    for name in work one fork copies/one copies/two; do wappa subvolume delete $name; done
    rmdir copies
    eventually has_free $((free - 4))
}

# check_trials: likewise.
check_trials() {
    mkdir plain
    (cd plain && fill)
    state plain >"$OUT/first"
    export -f change
    wappa try plain --discard -- bash -ec 'cd plain; change; [[ -e added ]]' 2>"$OUT/shown"
    grep -q 'renamed  a -> c/a' "$OUT/shown" || fail "the changes were not shown"
    diff "$OUT/first" <(state plain)

    export -f state
    # shellcheck disable=SC2016
    (cd plain && wappa try . --keep -- bash -ec 'change; state . >"$0"' "$OUT/second" 2>/dev/null && [[ -e added ]])
    diff "$OUT/second" <(state plain)

    # The descriptor leads past the fork.
    refused "has changed meanwhile" wappa try plain --keep -- \
        sh -c 'echo ours >plain/added; echo theirs >/proc/self/fd/3/added' 3<plain/.
    same "their change" "$(<plain/added)" theirs
    same "our change" "$(cat plain/.wappa-try-*/added)" ours
    wappa subvolume delete plain/.wappa-try-*

    exec 3>>plain/added
    # Its owner may write the file, but not read it.
    chmod 200 plain/added
    refused "has added open for writing" wappa try plain --keep -- sh -ec '
        chmod 600 plain/added; echo ours >>plain/added' 3>&-
    chmod 644 plain/added
    echo later >&3
    exec 3>&-
    same "their later write" "$(xargs <plain/added)" "theirs later"
    wappa subvolume delete plain/.wappa-try-*
    same "what is left" "$(wappa subvolume list plain --json)" '{"subvolumes":[]}'
}
