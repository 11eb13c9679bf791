# shellcheck shell=bash
# Checks of file systems on a directory that hold on every host. They need root, and work in a
# directory that anyone may enter.

nobody() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }

# check_dirfs HOST
check_dirfs() {
    step "dirfs on $1: bad sources"
    mkdir back outside
    touch outside/secret
    refused "does not exist" wappa mount absent mnt --fs dirfs --host "$1"
    refused "not a directory" wappa mount outside/secret mnt --fs dirfs --host "$1"

    step "dirfs on $1: what is there already, and what others change"
    echo old >back/old
    ln -s ../outside back/link
    mkdir back/covered
    mount -t tmpfs none back/covered
    touch back/covered/above
    (umask 077 && cd mnt && wappa mount ../back . --fs dirfs --host "$1")
    same "an old file" "$(<mnt/old) $(readlink mnt/link)" "old ../outside"
    same "what is mounted below" "$(ls mnt/covered)" ""
    umount back/covered
    echo new >back/new
    eventually test -e mnt/new
    echo more >>back/old
    same "a changed file" "$(xargs <mnt/old)" "old more"

    step "dirfs on $1: owners and permissions"
    (umask 0 && mkdir mnt/shared && nobody touch mnt/shared/file)
    same "what was made" "$(stat -c '%a %u' back/shared{,/file} | xargs)" "777 0 666 65534"
    refused "denied" nobody touch mnt/old
    install -m 666 /dev/null back/program
    mkfifo -m 666 opened changed
    nobody sh -c 'exec 3>>mnt/program; : >opened; : <changed; echo text >&3' &
    : <opened
    chmod u+s back/program
    : >changed
    wait $!
    same "a setuid file that was written" "$(stat -c %a back/program)" 666

    step "dirfs on $1: flags that change on an open file"
    head -c 5000 /dev/urandom >odd
    dd if=odd of=mnt/odd bs=4k oflag=direct status=none
    cmp odd back/odd
    if chattr +a back/old; then
        refused "not permitted" dd if=odd of=mnt/old conv=notrunc
        chattr -a back/old
    fi
    same "an append-only file" "$(xargs <back/old)" "old more"
    wappa umount mnt

    step "dirfs-prov on $1"
    wappa mount back mnt --fs dirfs-prov --host "$1"
    sort mnt/old >mnt/sorted
    wappa umount mnt
    wappa mount back mnt --fs dirfs-prov --host "$1"
    [[ $(wappa prov why mnt/sorted) == *old* ]] || fail "the input is not named"
    [[ -s back/.wappa && ! -e mnt/.wappa ]] || fail "the record is missing, or not hidden"
    wappa umount mnt
    rm -r back outside
}

# check_cryptdirfs HOST FS
check_cryptdirfs() {
    step "cryptfs over a directory, on $1"
    mkdir back
    (umask 077 && head -c 32 /dev/urandom >key && head -c 32 /dev/urandom >other)
    wappa mount back mnt --host "$1" --fs "$2" -o keyfile=key
    seq -f "secret %g" 9999 | tee plain >mnt/file
    wappa umount mnt
    if grep -rq secret back; then fail "the text is in the directory"; fi
    cp -r back copy
    refused "key" wappa mount copy mnt --host "$1" --fs "$2" -o keyfile=other
    wappa mount copy mnt --host "$1" --fs "$2" -o keyfile=key
    cmp plain mnt/file
    wappa umount mnt
    rm -r back copy
}
