#!/bin/bash
# guest-killed.sh [KILLS]: the guest is killed while it writes and upgrades. The image must pass fsck, and both
# hosts must find in it all that was fsynced. Each next guest carries on with the same image.
# kernels: latest
set -euo pipefail
# shellcheck source=tests/e2e/lib.sh
source tests/e2e/lib.sh
kills=${1:-1}

# report_synced FILE SOURCE: tells the host that FILE is durable, and starts with the bytes of SOURCE.
report_synced() {
    local sum
    sum=$(md5sum <"$2")
    echo "$(stat -c %s "$2") ${sum%% *} $1"
}

# writer DIR: makes data durable in several ways, for ever.
writer() {
    local dir=$1 number data log
    data=$(mktemp) log=$(mktemp)
    mkdir -p "$dir"
    for ((number = 0; ; number++)); do
        head -c $((1 + RANDOM * (RANDOM % 3) ** 5 / 4)) /dev/urandom >"$data"
        case $((number % 4)) in
        0) dd if="$data" of="$dir/$number" bs=64K conv=fsync status=none ;;
        1) dd if="$data" of="$dir/$number" bs=64K conv=fsync oflag=direct status=none ;;
        2)
            dd if="$data" of="$dir/draft" bs=64K conv=fdatasync status=none
            mv "$dir/draft" "$dir/$number"
            sync "$dir"
            ;;
        3)
            dd if="$data" of="$dir/log" bs=5000 conv=notrunc,fdatasync oflag=append status=none
            cat "$data" >>"$log"
            report_synced "$dir/log" "$log"
            continue
            ;;
        esac
        report_synced "$dir/$number" "$data"
    done
}

# Keeps work in flight that nobody syncs, and holds a file that has lost its name.
churn() {
    exec 3>mnt/nameless
    rm mnt/nameless
    head -c 1M /dev/urandom >&3
    while :; do
        rm -rf mnt/churn
        cp -r /usr/include/linux mnt/churn
    done
}

check_synced() {
    local bytes sum file
    while read -r bytes sum file; do
        same "$file" "$(head -c "$bytes" "$file" | md5sum)" "$sum  -"
        [[ $file == */log ]] || same "the size of $file" "$(stat -c %s "$file")" "$bytes"
    done <synced
}

check_and_write() {
    check_synced
    churn &
    writer "mnt/$1/a" &
    writer "mnt/$1/b" &
    wait -n
    fail "a writer stopped"
}

# Besides what was synced, whatever else survived must be readable.
check_all() {
    check_synced
    find mnt -type f -exec cat {} + >/dev/null
}

# shellcheck disable=SC2016 # The guest's shell expands it.
keep_upgrading='(until mountpoint -q mnt; do sleep 1; done
    while wappa upgrade mnt --to wappafs >/dev/null; do :; done; kill $$) &'

enter_scratch
wappa mkfs image --size 1G --force
: >synced
for ((kill = 1; kill <= kills; kill++)); do
    : >heard
    wappa vm --kernel "$KERNEL" --disk image --timeout 20m \
        -- bash -c "$keep_upgrading $(guest_script check_and_write $kill)" >heard &
    wanted=$((20 + RANDOM % 20))
    while (($(wc -l <heard) < wanted)); do
        kill -0 $! || fail "the guest ended by itself"
        sleep 0.05
    done
    kill -KILL $!
    wait $! 2>/dev/null || true
    flock image true
    # The last line may be cut short.
    head -n "$(wc -l <heard)" heard >>synced
    step "killed, with $(wc -l <synced) files synced"

    # FUSE recovers a copy, so that the next guest has to recover too.
    wappa fsck image
    cp --sparse=always image as-killed
    through_fuse check_all
    wappa fsck image
    mv as-killed image
done
wappa vm --kernel "$KERNEL" --disk image -- bash -c "$(guest_script check_all)"
wappa fsck image
