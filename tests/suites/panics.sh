# shellcheck shell=bash
# Makes the kernel mount on `mnt` panic at random, under programs that check their results.

# shellcheck source=tests/suites/restarts.sh
source tests/suites/restarts.sh

panic_every() { echo "$1" >/sys/module/wappa/parameters/panic_every; }
recoveries() { kernel_status mnt recoveries; }

# survive COUNT POINTS CHECK...: repeats the checks side by side, with a panic at one point in POINTS,
# until there have been COUNT recoveries. A check gets the number of its round.
survive() {
    local goal=$(($(recoveries) + $1)) check loop loops=() round
    rm -f failed
    panic_every "$2"
    for check in "${@:3}"; do
        (
            trap '(($? == 0)) || touch failed' EXIT
            for ((round = 1; ; round++)); do
                "$check" $round
                if (($(recoveries) >= goal)) || [[ -e failed ]]; then break; fi
            done
            echo "$check: $round rounds"
        ) &
        loops+=($!)
    done
    for loop in "${loops[@]}"; do wait "$loop"; done
    panic_every 0
    echo "$(recoveries) recoveries"
}

# make_inputs SOURCE_TREE: leaves the directory `tree` and its archive `tree.zip`.
make_inputs() {
    mkdir tree
    cp -r "$1"/docs/internals tree
    seq 100000 >tree/large
    echo small >tree/small
    ln -s large tree/link
    zip_tree
}

# Compares a copy with `tree`, from the cache and then from the file system, and removes it.
check_copy() {
    diff -r --no-dereference tree "$1"
    sync --file-system "$1"
    find "$1" -type f \( -name large -o -name small -o -name 'r*' \) \
        -exec dd if={} iflag=nocache count=0 status=none \;
    diff -r --no-dereference tree "$1"
    rm -r "$1"
}

copy_tree() {
    cp -r tree mnt/copy
    check_copy mnt/copy
}

unpack_archive() {
    unzip -q tree.zip -d mnt/unpacked
    check_copy mnt/unpacked
}

# Odd rounds use a write-ahead log, which is shared through a mapping.
use_database() {
    local modes=(delete wal) insert
    insert="insert into t select value, randomblob(900) from generate_series(1, 40);"
    same "the database" "$(sqlite3 -bail mnt/db "pragma journal_mode = ${modes[$1 % 2]};
        create table t(n, filler); $insert $insert update t set n = n * 2; $insert
        delete from t where n > 40; vacuum; select sum(n) from t; pragma integrity_check" | xargs)" \
        "${modes[$1 % 2]} 1660 ok"
    rm mnt/db
}

# The same cached, mapped and direct changes go to a file here and to one on the mount.
change_data() {
    local file n=$(($1 % 200 + 1))
    for file in expected mnt/data; do
        xfs_io -f -c "pwrite -q -S $n 100 300k" -c "truncate 250001" -c "falloc 400k 200k" \
            -c "mmap 0 600k" -c "mwrite -S $((n + 1)) 200k 250k" -c "sync_range -w 0 0" \
            -c "fpunch 5000 70000" -c "pwrite -q -S $((n + 2)) 590k 30k" -c fsync \
            -c "mwrite -S $((n + 3)) 0 20k" "$file"
        xfs_io -d -c "pwrite -q -S $((n + 4)) -b 64k 40k 128k" -c "pwrite -q -S $n -b 64k 1m 128k" "$file"
    done
    cmp expected mnt/data
    dd if=mnt/data iflag=direct bs=1M status=none | cmp expected
    rm expected mnt/data
}

# The calls that would fail, or undo their work, if they simply ran twice.
change_once() {
    # shellcheck disable=SC2016
    perl -MFcntl -e '
        require "syscall.ph";
        sub call { my ($name, @args) = @_; syscall("SYS_$name"->(), @args) >= 0 or die "$name: $!" }
        sub text { open my $file, "<", shift or die; <$file> }
        ($here, $tmpfile, $follow, $create, $exchange) = (-100, 020000000 | O_DIRECTORY | O_RDWR, 0x400, 1, 2);
        chdir "mnt" or die;
        for $name ("one", "two") {
            sysopen my $file, ".", $tmpfile or die "tmpfile: $!";
            syswrite $file, $name or die;
            call "linkat", $here, "/proc/self/fd/" . fileno $file, $here, $name, $follow;
        }
        for $round (1 .. 21) {
            call "renameat2", $here, "one", $here, "two", $exchange;
            call "setxattr", "one", "user.name", "value", 5, $create;
            call "removexattr", "one", "user.name";
            symlink "one", "three" and link "two", "four" or die "linking: $!";
            (stat "two")[3] == 2 and unlink("three", "four") == 2 or die "unlinking: $!";
            text("one") eq ($round % 2 ? "two" : "one") or die "the exchange was made twice or not at all";
        }
        unlink("one", "two") == 2 or die'
}

run_exerciser() {
    "$TARGET/suites/bin/fsx" -N 500 -S "$1" -f "$top/tests/suites/fsx.toml" -P . mnt/fsx >/dev/null
}

# check_volume: unmounts /dev/vda, which must be clean and hold nothing but its root.
check_volume() {
    rm -f mnt/fsx
    umount mnt
    [[ $(wappa fsck /dev/vda) == *"clean; 1 inode"* ]] || fail "$(wappa fsck /dev/vda 2>&1)"
}

top=$PWD
