# shellcheck shell=bash
# Real programs, on a mount whose server keeps dying. Each must end as it does on a plain directory.
#
# A program is a function that runs in an empty directory. It prints what its files cannot show.

PROGRAMS=(external_sort copy unpack sqlite rocksdb)

external_sort() {
    mkdir runs
    sort --buffer-size 24K --temporary-directory runs --output sorted "$INPUTS/lines"
}

copy() {
    cp -r "$INPUTS/tree" copy
}

unpack() {
    unzip -q "$INPUTS/tree.zip"
}

sqlite() {
    sqlite3 db <"$INPUTS/sql"
}

# Its files hold times and random ids.
rocksdb() {
    ldb --db=db --create_if_missing --write_buffer_size=65536 load <"$INPUTS/pairs"
    ldb --db=db compact
    ldb --db=db checkconsistency
    mv db rocksdb
}

outcome() {
    local status=0
    (cd "$2" && "$1") 2>&1 || status=$?
    echo "status $status"
}

contents() (
    cd "$1" || exit
    if [[ -d rocksdb ]]; then ldb --db=rocksdb scan | cksum; fi
    find . -name rocksdb -prune -o -type d -printf '%p %m\n' -o -printf '%p %y %m %n %s %l\n' | sort
    find . -name rocksdb -prune -o -type f -exec cksum {} + | sort
)

# Makes the inputs, and runs each program undisturbed.
prepare() {
    local release program n
    IFS=.- read -ra release < <(uname -r)
    if ((release[0] * 100 + release[1] < 609)); then echo "recovery needs Linux 6.9" && exit 77; fi

    export INPUTS=$SCRATCH/inputs XDG_STATE_HOME=$SCRATCH/state LC_ALL=C
    mkdir -p "$INPUTS"/tree/{a/b,c}
    for n in {1..4}; do seq $((n ** 7)) | tee "$INPUTS"/tree/{a,a/b,c}/"$n" >/dev/null; done
    ln -s a/b "$INPUTS/tree/link"
    (cd "$INPUTS" && zip -qry tree.zip tree)
    seq 6000 | rev >"$INPUTS/lines"
    seq 4000 | sed 's/.*/key-& ==> a value for &/' >"$INPUTS/pairs"
    {
        echo "create table t(n integer primary key, text);"
        seq 5 | sed "s/.*/insert into t select null, printf('%0900d', value) from generate_series(1, 9);/"
        echo "pragma journal_mode = wal; delete from t where n % 3 = 0; pragma integrity_check;"
    } >"$INPUTS/sql"
    for program in "${PROGRAMS[@]}"; do
        mkdir -p "plain/$program"
        outcome "$program" "plain/$program" >"plain/$program.outcome"
        same "$program, undisturbed" "$(tail -n 1 "plain/$program.outcome")" "status 0"
        contents "plain/$program" >"plain/$program.contents"
    done
}

# run_on_mount PROGRAM DIR
run_on_mount() {
    mkdir "mnt/$2"
    outcome "$1" "mnt/$2" | diff "plain/$1.outcome" - || fail "$1 ended otherwise"
}

# check_volume FS: each directory PROGRAM or PROGRAM.N must hold what it should, once mounted anew.
check_volume() {
    local dir
    wappa umount mnt
    if [[ $1 == wappafs* ]]; then wappa fsck image >/dev/null; fi
    wappa mount image mnt --fs "$1"
    for dir in mnt/*; do
        contents "$dir" | diff "plain/$(basename "${dir%.*}").contents" - || fail "$dir differs"
    done
    wappa umount mnt
    if grep -ras "the shadow disagrees" "$XDG_STATE_HOME" -l; then fail "the shadow disagrees"; fi
}

# inject FS STANDBY FAULTS PROGRAM: adds the crashes to $injected. hosts/server/oplog/src/faults.rs has the faults.
inject() {
    local options=standby=$2
    if [[ $1 == wappafs* ]]; then options+=,commit=3600; fi
    wappa mkfs image --size 128M --force --fs "$1" >/dev/null
    WAPPA_FAULTS=$3 wappa mount image mnt --fs "$1" -o "$options"
    run_on_mount "$4" "$4"
    local recoveries shadows
    shadows=$(status_of shadow_recoveries) recoveries=$(status_of recoveries)
    ((recoveries > 0)) || fail "nothing was injected; that takes a debug build"
    # The few that went the other way count for neither.
    if [[ $2 == shadow ]]; then injected=$((injected + shadows)); else injected=$((injected + recoveries - shadows)); fi
    echo "$*: $recoveries recoveries"
    check_volume "$1"
}

# status_key KEY: from one status, which is in $status.
status_key() { awk -v key="$1" '$1 == key { print $2 }' <<<"$status"; }

has_replaced() {
    status=$(wappa status mnt)
    [[ -n $(status_key "$1") && $(status_key "$1") != "$2" ]]
}

# kill_at_random KILLS [HOST]: three programs run at once, again and again, while so many of the mount's processes are
# killed. One time in four, a second one is killed within 10 ms of the first, unless both are supervisors.
kill_at_random() {
    local loop loops=() kills status first second pid other runner=() signals=(KILL KILL SEGV ABRT)
    local keys=(server_pid standby_pid supervisor_pid standby_supervisor_pid) counts=(0 0 0 0)
    rm -f enough
    wappa mkfs image --size 4G --force >/dev/null
    (ulimit -c 0 && wappa mount image mnt -o commit=1 --host "${2:-fuse}")
    if [[ ${2:-} == direct ]]; then runner=(wappa run --); fi
    for loop in 0 1 2; do
        (
            for ((run = loop; ; run += 3)); do
                program=${PROGRAMS[run % ${#PROGRAMS[@]}]}
                "${runner[@]}" bash -c "set -euo pipefail; $(declare -f); run_on_mount $program $program.$run"
                [[ ! -e enough ]] || break
            done
        ) &
        loops+=($!)
    done
    status=$(wappa status mnt)
    for ((kills = 0; kills < $1; kills++)); do
        sleep "0.0$((RANDOM % 5))$((RANDOM % 10))"
        first=$((RANDOM % 4)) second=$((RANDOM % 16))
        pid=$(status_key "${keys[first]}") other=$(status_key "${keys[second % 4]}")
        # Only a server takes SIGSEGV from outside for a crash.
        kill "-${signals[first == 0 ? RANDOM % 4 : 0]}" "$pid"
        counts[first]=$((counts[first] + 1))
        if ((second < 4 && second != first && (first < 2 || second < 2))); then
            sleep "0.00$((RANDOM % 10))"
            # A supervisor that takes over during a recovery ends that server itself.
            if kill -KILL "$other" 2>/dev/null; then counts[second]=$((counts[second] + 1)) kills=$((kills + 1)); fi
            eventually has_replaced "${keys[second]}" "$other"
        fi
        eventually has_replaced "${keys[first]}" "$pid"
    done
    touch enough
    for loop in "${loops[@]}"; do wait "$loop"; done
    status=$(wappa status mnt)
    same "the supervisor's recoveries" "$(status_key supervisor_recoveries)" "${counts[2]}"
    same "failed requests" "$(status_key failed_requests)" 0
    echo "kills of ${keys[*]%_pid}: ${counts[*]}, during $(find mnt -mindepth 1 -maxdepth 1 | wc -l) runs"
    check_volume wappafs
}
