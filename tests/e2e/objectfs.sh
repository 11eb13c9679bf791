#!/bin/bash
# objectfs.sh [COUNT]: examples/objectfs against SeaweedFS, checked through rclone.
# timeout: 600
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
# shellcheck source=tests/suites/bucket.sh
source tests/suites/bucket.sh
# shellcheck source=tests/suites/restarts.sh
source tests/suites/restarts.sh
count=${1:-10} server=$(dirname "$LAB")/objectfs
proxy=$PWD/tests/suites/slow-proxy.pl
install_s3_programs
enter_scratch
export XDG_STATE_HOME=$SCRATCH/state
start_bucket
# shellcheck disable=SC2154 # start_bucket sets it.
trap 'kill -KILL $weed' EXIT
mkdir spool
options=endpoint=$endpoint,region=us-east-1,spool=$PWD/spool

step "bad input"
refused "s3://" wappa mount test mnt --fs "$server" -o "$options"
refused "absent" wappa mount s3://absent mnt --fs "$server" -o "$options"
refused "AWS_ACCESS_KEY_ID" env -u AWS_ACCESS_KEY_ID wappa mount s3://test mnt --fs "$server" -o "$options"

step "reading, and a listing of several pages"
mkdir -p tree/many "tree/a b/ü%20#"
seq 1100 | split --lines 1 --suffix-length 3 - tree/many/
head -c 30M /dev/urandom >tree/large
echo text >"tree/a b/ü%20#/?"
s3 copy --transfers 16 tree :s3:test/top
wappa mount s3://test/top mnt --fs "$server" -o "$options"
diff -r tree mnt

step "what is written is in the bucket when close returns"
cp tree/large mnt/copy
s3 cat :s3:test/top/copy | cmp - tree/large
for line in 1 2 3; do
    echo $line >>mnt/many/baa
    ls -l mnt/many >/dev/null
done
same "appends between listings" "$(s3 cat :s3:test/top/many/baa | xargs)" "677 1 2 3"
mv mnt/many/baa mnt/moved
truncate --size 3 mnt/moved
rm mnt/copy
same "the keys" "$(s3 lsf :s3:test/top | xargs -d '\n')" "a b/ large many/ moved"
same "the moved object" "$(s3 cat :s3:test/top/moved)" 677

cp tree/large mnt/unmoved
: >mnt/empty
s3 copyto tree/many/aaa :s3:test/top/typed --header-upload "Content-Type: text/x-kept"
for name in unmoved empty typed; do mv mnt/$name "mnt/a b/ü%20#/$name"; done
for name in unmoved empty typed; do mv "mnt/a b/ü%20#/$name" mnt/$name; done
s3 cat :s3:test/top/unmoved | cmp - tree/large
same "moved objects" "$(s3 lsf --format ps :s3:test/top --include '/{empty,typed}' | xargs)" "empty;0 typed;2"
same "a moved object's type" "$(s3 lsf --format m :s3:test/top/typed)" text/x-kept

step "$count kills and upgrades"
read_large() { cmp tree/large mnt/large; }
write_slowly() {
    for part in 1 2 3; do
        seq -f "$1 $part %g" 5000
        sleep 0.1
    done | tee written >mnt/written
    s3 cat :s3:test/top/written | cmp - written
}
(disturb "$count" "$server" read_large write_slowly change_names)
wappa umount mnt
same "the spool" "$(ls -A spool)" ""

read -r port <<<"$(free_ports 1)"
perl "$proxy" "$port" "${endpoint##*:}" &
trap 'kill -KILL $weed; kill '$! EXIT
eventually test -e listening

# cut_at PATTERN COMMAND...: kills the server while the proxy holds the request that matches. The
# command must succeed all the same.
cut_at() {
    local command
    rm -f held release answer
    echo "$1" >pattern && mv pattern hold
    "${@:2}" &
    command=$!
    eventually test -e held
    kill -KILL "$(status_of server_pid)"
    wait $command
}

# arrives_late KEY CONTENT: lets the held request go, after which the object must have this content.
arrives_late() {
    touch release
    eventually test -s answer
    echo "the late request got $(<answer)"
    same "the object $1" "$(s3 cat ":s3:test/$host/$1" 2>/dev/null | md5sum)" "$(printf %s "$2" | md5sum)"
}

# A redirection would close the file twice, and so upload it while it is empty.
put() { printf %s "$2" | perl -0777 -e 'open F, ">", shift and syswrite F, <STDIN> and close F or die $!' "mnt/$1"; }
end_of_upload() { echo "^(POST \S*/$1\?uploadId|PUT \S*/$1 )"; }
deletion='^(DELETE (?!\S*uploadId)|POST \S*\?delete)'
large=$(seq 1500000)

for host in fuse direct; do
    wappa mount s3://test/$host mnt --fs "$server" --host $host -o "${options/$endpoint/http://127.0.0.1:$port}"

    step "$host: late uploads"
    cut_at "$(end_of_upload a)" put a old
    put a new
    arrives_late a new
    cut_at "$(end_of_upload a)" put a between
    put a new
    arrives_late a new
    cut_at "$(end_of_upload b)" put b deleted
    rm mnt/b
    arrives_late b ""
    cut_at "$(end_of_upload b)" put b "$large"
    put b small
    arrives_late b small

    step "$host: a late copy"
    cut_at "$(end_of_upload b)" mv mnt/a mnt/b
    put a new
    put b newer
    arrives_late b newer

    step "$host: late deletions, of other content and of the same"
    cut_at "$deletion" rm mnt/a
    put a other
    arrives_late a other
    for content in same "$large"; do
        put c "$content"
        cut_at "$deletion" rm mnt/c
        put c "$content"
        arrives_late c "$content"
    done

    step "$host: a rename that must not replace is cut after its copy"
    if [[ $host == direct ]]; then runners=(env "wappa run --"); else runners=(env); fi
    for runner in "${runners[@]}"; do
        put d "$runner"
        # shellcheck disable=SC2086 # It has several words.
        cut_at "$deletion" $runner mv --no-clobber mnt/d mnt/e
        [[ ! -e mnt/d ]] || fail "the old name is left"
        arrives_late e "$runner"
        rm mnt/e
    done
    wappa umount mnt
done
same "the spool" "$(ls -A spool)" ""
