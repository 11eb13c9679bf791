#!/bin/bash
# Everyday work with whichever coreutils come first on the PATH.
set -eu
mkdir -p tree/{a,b/c}
seq 20000 | tee tree/a/numbers tree/b/copy | wc
install -m 640 tree/a/numbers tree/b/c/installed
tail -c 12 tree/b/c/installed
head -n 2 tree/b/copy
cp -a tree copied
ln -s numbers copied/a/link && ln copied/a/numbers copied/hard
mv copied/b/copy copied/b/moved
truncate -s 100 copied/b/moved
dd if=tree/a/numbers of=copied/part bs=1000 skip=3 count=5 conv=fsync status=none
sort -r -o copied/sorted tree/a/numbers
(cd copied && split -l 7000 sorted && cat x?? | cmp - sorted && tac xac | head -n 1)
touch -d 2001-02-03 copied/part && stat -c '%n %s %a %h %y' copied/part
chmod -R go= copied/b
cp copied/sorted "$(mktemp -p tree/a)"
find copied -type f -printf '%p %s %m %n\n' | sort
find copied -type f | sort | xargs cksum
du -sb copied/a | cut -f 2
ls -R copied
rm -r tree copied/b
rmdir copied 2>/dev/null || ls
