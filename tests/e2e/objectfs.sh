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
