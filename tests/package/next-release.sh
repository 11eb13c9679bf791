#!/bin/bash
# next-release.sh DIR makes DIR a checkout of this source as the next patch release would have it.
# What has not changed since the last time keeps its date, so Cargo builds only the rest.
set -euo pipefail
dir=$1 draft=$1.draft

old=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
new=${old%.*}.$((${old##*.} + 1))
rm -rf "$draft"
mkdir -p "$dir" "$draft"
git ls-files -z | xargs -0 cp --parents --target-directory "$draft"
cd "$draft"
sed -i "s/^version = \"$old\"$/version = \"$new\"/" Cargo.toml
cargo update --quiet --offline --workspace
# The host then knows more of the kernel's structures, which must not change what it exports.
sed -i '0,/^#include <linux/s##\#include <linux/netdevice.h>\n&#' hosts/kernel/module/wappa.h

git init --quiet "$dir"
git --git-dir "$dir/.git" --work-tree . add --all
tree=$(git --git-dir "$dir/.git" write-tree)
git -C "$dir" update-index -q --really-refresh || true
git -C "$dir" read-tree --reset -u "$tree"
git -C "$dir" clean --quiet --force -d
rm -r "$draft"
