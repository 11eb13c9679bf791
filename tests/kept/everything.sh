#!/bin/bash
# Makes one of everything in the current directory.
set -euo pipefail
mkdir -p dir/sub empty shared; seq 20000 >dir/numbers; echo hello >dir/sub/small; touch nothing
ln dir/numbers link; ln -s dir/numbers symlink; ln -P symlink symlink2
ln -s "$(printf '%04000d' 7)" far
mkfifo pipe; mknod char c 1 3; mknod block b 259 70000
echo start >sparse; echo middle | dd of=sparse bs=1 seek=5000000 status=none; truncate -s 9M sparse
touch $'new\nline' $'\xff\xfe' 'Grüße' -- -n "$(printf '%0255d' 1)"
chown -h 1234:5678 dir/numbers symlink pipe; chmod 6751 dir/numbers; chmod 3777 shared; chmod 0 empty
setfattr -n user.colour -v blue dir/numbers; setfattr -n user.empty dir
setfattr -n user.long -v "$(printf '%03000d' 5)" nothing; setfattr -h -n trusted.mark -v 0x00ff symlink
setfacl -m u:42:rw dir/sub/small pipe; setfacl -d -m g:43:rx shared
chown 7:8 .; chmod 750 .; setfattr -n user.top -v 1 .
find . -exec touch -h -d '2001-02-03 04:05:06.789012345 UTC' {} +; touch -m -d '1960-01-01 UTC' nothing
