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
    check_appends env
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

# check_appends [RUNNER...]
# Appends go to the backing file's true end, and only while the open file has the flag.
# shellcheck disable=SC2016 # Perl expands them.
check_appends() {
    rm -f mnt/log mnt/race
    "$@" perl -MFcntl -e '
        sub put { syswrite $_[0], $_[1] or die "$!" }
        open my $own, ">>", "mnt/log" and open my $other, ">>", "back/log" or die "$!";
        put $own, "gone";
        truncate $other, 0;
        put $own, "a1"; put $other, "b2"; put $own, "c3";
        fcntl $own, F_SETFL, 0;
        sysseek $own, 0, 0;
        put $own, "A";
        fcntl $own, F_SETFL, O_APPEND;
        put $other, "d4"; put $own, "e5";
        open my $plain, "+<", "mnt/log" or die "$!";
        fcntl $plain, F_SETFL, O_APPEND;
        put $other, "f6"; put $plain, "g7";
        fcntl $plain, F_SETFL, 0;
        sysseek $plain, 2, 0;
        put $plain, "B"'
    same "a file whose O_APPEND changes" "$(<back/log)" A1B2c3d4e5f6g7
    "$@" perl -e 'my $is_other = fork;
        open my $log, ">>", $is_other ? "back/race" : "mnt/race" or die "$!";
        for (1 .. 2000) { syswrite $log, "$is_other $_\n" or die "$!"; select undef, undef, undef, 1e-5 }
        wait'
    same "the lines of two appenders" "$(sort -u back/race | wc -l)" 4000
    # Whoever loses the race to make a file opens the winner's.
    mkdir mnt/made
    "$@" perl -e 'my $top = fork ? "back" : "mnt";
        for (1 .. 300) { open my $file, ">>", "$top/made/$_" or die "$!"; print $file "x" }
        wait'
    same "the bytes in files that two made at once" "$(cat back/made/* | wc -c)" 600
    rm -r mnt/made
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
