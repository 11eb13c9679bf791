# shellcheck shell=bash
# An S3 server on loopback, for the tests. Source it after lib.sh.

# Puts SeaweedFS and rclone on the PATH, or skips the test.
install_s3_programs() {
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/wappa/s3-programs
    PATH=$PATH:$prefix/bin
    if command -v weed >/dev/null && command -v rclone >/dev/null; then return; fi
    if ! command -v micromamba >/dev/null; then
        echo "it needs weed and rclone on the PATH, or micromamba to install them"
        exit 77
    fi
    mkdir -p "${prefix%/*}"
    flock "$prefix.lock" micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge seaweedfs rclone
}

free_ports() {
    perl -MIO::Socket::INET -e 'print join " ", map $_->sockport,
        map IO::Socket::INET->new(Listen => 1, LocalAddr => "127.0.0.1"), 1 .. shift' "$1"
}

# Starts the server in the directory `weed`, with the bucket `test`. It sets `endpoint` and `weed`.
start_bucket() {
    local part ports flags=()
    unset "${!AWS_@}" "${!RCLONE_@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
    export AWS_ACCESS_KEY_ID=key$RANDOM AWS_SECRET_ACCESS_KEY=secret$RANDOM
    read -ra ports <<<"$(free_ports 8)"
    for part in master volume filer s3; do
        flags+=("-$part.port=${ports[0]}" "-$part.port.grpc=${ports[1]}")
        endpoint=http://127.0.0.1:${ports[0]} ports=("${ports[@]:2}")
    done
    mkdir weed
    printf '[leveldb2]\nenabled = true\ndir = "filer"\n' >weed/filer.toml
    printf '[master.volume_growth]\ncopy_1 = 1\n' >weed/master.toml
    env --chdir weed HOME="$PWD/weed" weed -logtostderr server -s3 -dir=. -master.telemetry=false \
        -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.port.iceberg=0 -filer.localSocket=filer.sock \
        -s3.localSocket=s3.sock "${flags[@]}" 2>weed/log &
    # shellcheck disable=SC2034 # The test ends it.
    weed=$!
    eventually s3 mkdir :s3:test 2>/dev/null
    # Uploads fail until the server has made a volume for the bucket, some 15 seconds after its start.
    seq 9999 >weed/probe
    until s3 copyto weed/probe :s3:test/probe1 && s3 copyto weed/probe :s3:test/probe2; do sleep 1; done 2>/dev/null
}

# s3 ARG...: rclone, as a second client.
s3() {
    rclone --config /dev/null --quiet --retries 1 --low-level-retries 1 --s3-provider SeaweedFS \
        --s3-region us-east-1 --s3-endpoint "$endpoint" --s3-access-key-id "$AWS_ACCESS_KEY_ID" \
        --s3-secret-access-key "$AWS_SECRET_ACCESS_KEY" "$@"
}
