#!/bin/bash
# direct.sh [FSX_OPERATIONS KILLS UPGRADES PJDFSTEST_PATTERN]: real programs end the same under
# `wappa run` as on a plain directory, while files move between workers and servers come and go.
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh
# shellcheck source=tests/suites/crashes.sh
source tests/suites/crashes.sh
# shellcheck source=tests/suites/direct.sh
source tests/suites/direct.sh
export FSX_OPERATIONS=${1:-1000} SUITES=$PWD/tests/suites
kills=${2:-10} upgrades=${3:-6} pjdfstest_pattern=${4:-'^(open|mkdir|unlink|ftruncate|posix_fallocate)::'}
PROGRAMS+=(version_control archive script build exercise exercise_plainly)

install_crates
PATH=$target/suites/bin:$PATH
pack_project "$("$LAB" sample-source)"
enter_scratch
require_direct
unset MAKEFLAGS MAKELEVEL

version_control() {
    # shellcheck disable=SC2031 # pack_project has its own.
    export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
    export GIT_{AUTHOR,COMMITTER}_{NAME=test,EMAIL=test@localhost,DATE=2020-01-01T00:00Z}
    git clone --quiet --no-local "$SCRATCH/project.git" clone && cd clone &&
        git checkout --quiet -b side && git mv README moved && echo more | tee -a ./*.c &&
        git commit --quiet --all --message side && git checkout --quiet - &&
        git merge --quiet --no-ff --no-edit side && git gc --quiet && git fsck --strict --no-progress &&
        git status --short && git log --format='%H %T' && rm -rf .git
}

archive() {
    tar -xf "$SCRATCH/project.tar" --no-same-owner &&
        tar -cf again.tar --sort name --owner 0 --group 0 project && tar -tvf again.tar
}

script() {
    local n line
    exec 3>log
    exec 4<log
    for n in {1..10}; do
        mkdir -p "d/$n" && echo "$n" >"d/$n/new" && mv "d/$n/new" "d/$n/f"
        (cd "d/$n" && cat f f >&3 && sed -i 's/$/!/' f)
        read -r -u 4 line && echo "$line" >>appended
    done
    cat d/*/f - <&4 | sort -n | tee sorted
    rm -r d/[2-5] && find d | sort && [[ -s log && ! -e d/2 ]]
}

build() {
    tar -xf "$SCRATCH/project.tar" --no-same-owner --strip-components 1 &&
        make --silent -j2 bzip2 CFLAGS=-O0 && ./bzip2 -1 <sample1.ref | cmp - sample1.bz2
}

# Its first mapping promotes the file, until it is opened again.
exercise() {
    fsx -N "$FSX_OPERATIONS" -S 1 -f "$SUITES/fsx.toml" -P "$SCRATCH" file
}

exercise_plainly() {
    fsx -N "$FSX_OPERATIONS" -S 2 -f "$SUITES/fsx-direct.toml" -P "$SCRATCH" file
}

# with_library PROGRAM DIR: the shell that runs the program has the library too.
with_library() {
    wappa run -- bash -c "set -euo pipefail; $(declare -f); run_on_mount $1 $2"
}

# Writers with and without the library take turns on one database, and in one directory.
shared_database() {
    seq 20 | sed "s/.*/insert into t values ('$1', &);/" | "${@:2}" sqlite3 -cmd ".timeout 600000" -bail mnt/shared/db
}

shared_directory() {
    # shellcheck disable=SC2016 # The inner shell expands them.
    "${@:2}" bash -ec 'for n in {1..50}; do
        echo "$0 $n" >>mnt/shared/log
        echo "$0 $n" >"mnt/shared/$0" && mv "mnt/shared/$0" mnt/shared/latest
        read -r _ number <mnt/shared/latest && ((number > 0))
    done' "$1"
}

# in_parallel DISTURBANCE: two loops with the library and one without run programs until it has ended,
# and each program has had its turn with the library.
in_parallel() {
    local loop loops=() run program runners=(with_library with_library run_on_mount)
    rm -f enough
    for loop in 0 1 2; do
        (
            for ((run = loop; ; run += 2)); do
                program=${PROGRAMS[run % ${#PROGRAMS[@]}]}
                "${runners[loop]}" "$program" "$program.$loop-$run"
                [[ ! -e enough ]] || ((loop < 2 && run + 2 < ${#PROGRAMS[@]})) || break
            done
        ) &
        loops+=($!)
    done
    trap 'touch enough; wait' EXIT
    "$1"
    touch enough
    for loop in "${loops[@]}"; do wait "$loop"; done
    echo "$(find mnt -mindepth 1 -maxdepth 1 | wc -l) runs"
}

has_served() { (($(served) > 0)); }

# Each server has served a direct request before it goes.
replace_servers() {
    local left_kills=$kills left_upgrades=$upgrades server
    while ((left_kills + left_upgrades > 0)); do
        eventually has_served
        sleep "0.$((RANDOM % 3))$((RANDOM % 10))"
        if ((RANDOM % (left_kills + left_upgrades) < left_kills)); then
            server=$(status_of server_pid) left_kills=$((left_kills - 1))
            kill -KILL "$server"
            eventually test ! -e "/proc/$server"
        else
            wappa upgrade mnt --to wappafs >/dev/null
            left_upgrades=$((left_upgrades - 1))
        fi
    done
}

prepare

step "each program alone"
new_direct_volume 1G
for program in "${PROGRAMS[@]}"; do
    before=$(served)
    with_library "$program" "$program"
    echo "$program: $(($(served) - before)) direct requests"
    (($(served) > before)) || fail "$program never took the direct path"
done
check_volume wappafs

step "sharing files with programs that lack the library"
new_direct_volume 256M workers=2,shuffle
mkdir mnt/shared
sqlite3 mnt/shared/db "create table t(writer, n)"
sharers=()
for work in shared_database shared_directory; do
    for writer in "a wappa run --" "b wappa run --" "c env"; do
        # shellcheck disable=SC2086 # It is a name and a command.
        $work $writer &
        sharers+=($!)
    done
done
for sharer in "${sharers[@]}"; do wait "$sharer"; done
same "the database" "$(sqlite3 mnt/shared/db 'pragma integrity_check; select count(*) from t' | xargs)" "ok 60"
same "the log" "$(sort --stable --key 1,1 mnt/shared/log | xargs)" "$(echo {a,b,c}\ {1..50})"
(($(status_of counter.direct_moves) > 0)) || fail "nothing was moved"
end_direct_volume

step "$kills kills and $upgrades upgrades, while files move"
RANDOM=1
new_direct_volume 8G workers=2,shuffle,commit=1
in_parallel replace_servers
same "recoveries" "$(status_of recoveries)" "$kills"
same "upgrades" "$(status_of upgrades)" "$upgrades"
check_volume wappafs

if ((EUID != 0)); then echo "the rest passed, but pjdfstest needs root" && exit 77; fi
step "pjdfstest"
chmod a+rx "$SCRATCH"
new_direct_volume 1G workers=2,shuffle
pjdfstest=(pjdfstest -c "$SUITES/pjdfstest.toml" --path "$SCRATCH/mnt" --secondary-fs "$SCRATCH")
verdicts() { awk '/^[a-z_]+::/ { print $1, $2 }' | sort; }
"${pjdfstest[@]}" | verdicts | grep -E "$pjdfstest_pattern" >without
# Many cases change their ids, which ends the direct path, so each gets a process of its own.
while read -r name _; do
    wappa run -- "${pjdfstest[@]}" --exact "pjdfstest::tests::$name"
done <without | verdicts >with
diff without with
echo "$(grep -c ' ok$' without) cases pass both ways, with $(served) direct requests"
has_served || fail "pjdfstest never took the direct path"
end_direct_volume
