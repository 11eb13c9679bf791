# shellcheck shell=bash
# Kills and upgrades the server of `mnt`, under programs that check what they read.

# disturb COUNT SUCCESSOR CHECK...: repeats each check while the server is killed COUNT times and
# upgraded as often. A check gets the number of its round. On the kernel host there are only upgrades.
disturb() {
    local count=$1 successor=$2 check loop loops=() round server
    rm -f enough
    for check in "${@:3}"; do
        (
            for ((round = 1; ; round++)); do
                "$check" $round
                if [[ -e enough ]]; then break; fi
            done
            echo "$check: $round rounds"
        ) &
        loops+=($!)
    done
    trap 'touch enough' EXIT
    for ((round = 0; round < count; round++)); do
        sleep "0.0$((RANDOM % 10))"
        wappa upgrade mnt --to "$successor" >/dev/null
        server=$(status_of server_pid)
        if [[ $(status_of host) == kernel ]]; then continue; fi
        sleep "0.0$((RANDOM % 10))"
        kill -KILL "$server"
        eventually has_recovered $((round + 1))
    done
    touch enough
    for loop in "${loops[@]}"; do wait "$loop"; done
    same "upgrades" "$(status_of upgrades)" "$count"
}

has_recovered() { [[ $(status_of recoveries) == "$1" ]]; }

# Every step must happen exactly once, or this or the next one fails.
change_names() {
    local dir=mnt/names
    mkdir $dir
    (set -o noclobber && echo "$1" >$dir/a)
    echo more >>$dir/a
    mv $dir/a $dir/b
    same "the directory" "$(ls $dir) $(xargs <$dir/b)" "b $1 more"
    rm $dir/b
    rmdir $dir
}

# A file stays usable while its directory moves and after it has lost its name.
keep_files_open() {
    local line
    mkdir -p mnt/open/sub
    exec 3>mnt/open/sub/file
    exec 4<mnt/open/sub/file
    ln mnt/open/sub/file mnt/open/link
    mv mnt/open mnt/moved
    for name in sub/file link; do
        rm mnt/moved/$name
        sleep 0.1
        echo "$1 $name" >&3
        read -r -u 4 line
        same "an open file" "$line" "$1 $name"
    done
    exec 3>&- 4<&-
    rm -r mnt/moved
}

exercise_file() {
    fsx -N 200 -S "$1" -P . mnt/fsx >/dev/null
}

# pack_zip SOURCE_TREE: leaves the directory `tree` and its archive `tree.zip`.
pack_zip() {
    mkdir tree
    cp -r "$1"/docs tree
    seq 500000 >tree/large
    ln -s large tree/link
    zip_tree
}

zip_tree() {
    local git=(git --git-dir tree.git --work-tree tree)
    "${git[@]}" init --quiet
    "${git[@]}" add .
    "${git[@]}" archive --output tree.zip "$("${git[@]}" write-tree)"
}

compare_tree() {
    diff -r --no-dereference tree mnt
    # The next round is to reach the file system again.
    find mnt -type f -size +8k -exec dd if={} iflag=nocache count=0 status=none \;
}
