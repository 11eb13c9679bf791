#!/bin/bash
# deb.sh [PROFILE] builds the packages that `control` lists, from the files that git knows, into
# target/deb/VERSION. PROFILE is Cargo's, and `release` unless given.
set -euo pipefail
umask 022
cd "$(dirname "$0")/.."

fail() {
    echo "deb.sh: $*" >&2
    exit 1
}

profile=${1:-release}
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
built=$target/${profile/#dev/debug} out=$target/deb/$version
maintainer="${DEBFULLNAME:-Wappa} <${DEBEMAIL:-root@localhost}>"

[[ $version =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]] || fail "modules are named after the version; make '$version' three numbers"
[[ $(dpkg --print-architecture) == amd64 ]] || fail "the packages are for amd64; use \`cargo install\` here"
git ls-files --error-unmatch Cargo.toml &>/dev/null || fail "this is no git checkout; run: git init && git add ."

cargo build --profile "$profile" --locked --package wappa-cli --package wappa-lab --package wappa-track \
    --package wappa-preload --package wappa-sched-attach --lib --bins --example lab

mkdir -p "$target/deb"
stage=$(mktemp -d "$target/deb/stage.XXXXXX")
trap 'rm -rf "$stage"' EXIT
home=usr/lib/wappa/$version

stage_release() {
    local file dir=$stage/wappa-$version/$home
    mkdir -p "$dir/source"
    for file in wappa wappa-track wappa-sched-attach libwappa_preload.so; do
        # The symbols stay, for backtraces.
        strip --strip-debug -o "$dir/$file" "$built/$file"
    done
    chmod 644 "$dir"/*.so
    # The first run makes the links for the loader, which a user could not do there.
    "$dir/wappa" run -- true
    git ls-files -z | xargs -0 cp --parents --no-dereference --target-directory "$dir/source"

    # dpkg-shlibdeps insists on a source package and a binary one around them.
    mkdir "$stage/wappa-$version/DEBIAN"
    install -D /dev/null "$stage/debian/control"
    libraries=$(cd "$stage" && dpkg-shlibdeps --warnings=0 -O "$dir"/*wappa*)
    libraries=${libraries#shlibs:Depends=}
}

stage_links() {
    local name usr=$stage/wappa/usr
    mkdir -p "$usr"/{bin,sbin,share/doc/wappa}
    for name in bin/wappa sbin/{mount,mkfs,fsck}.wappafs{,-prov} sbin/mount.dirfs{,-prov}; do
        ln -s "../lib/wappa/$version/wappa" "$usr/$name"
    done
    "$built/wappa" package manuals "$usr/share"
    gzip -9n "$usr"/share/man/*/*
    ln -s "../../../lib/wappa/$version/source/docs" "$usr/share/doc/wappa/docs"
    install -Dm 644 -t "$usr/lib/udev/rules.d" packaging/66-wappa.rules
    install -Dm 644 -t "$usr/share/wappa" packaging/alerts.yml
    install -D packaging/fsck-generator.sh "$usr/lib/systemd/system-generators/wappa-fsck-generator"
    install -D packaging/wappa.postinst.sh "$stage/wappa/DEBIAN/postinst"
}

stage_modules() {
    local root package hook event trees roots=("$stage"/{wappa-dkms,"wappa-modules-$version"})
    "$built/wappa" package dkms "${roots[@]}"
    for root in "${roots[@]}"; do
        trees=$(sed -n 's/^PACKAGE_NAME=//p' "$root"/usr/src/*/dkms.conf | xargs)
        package=${root##*/} hook=usr/lib/wappa/kernel-hooks/${root##*/}
        fill_in hook "$root/$hook"
        fill_in postinst "$root/DEBIAN/postinst"
        fill_in prerm "$root/DEBIAN/prerm"
        for event in postinst header_postinst; do
            mkdir -p "$root/etc/kernel/$event.d"
            # run-parts passes over a name with a dot. A link is no conffile, and goes with its package.
            ln -s "/$hook" "$root/etc/kernel/$event.d/${package//./_}"
        done
    done
}

# fill_in SCRIPT PATH, for the package that stage_modules is at.
fill_in() {
    sed "s/@TREES@/$trees/; s/@VERSION@/$version/g; s|@HOOK@|/$hook|" "packaging/dkms.$1.sh" |
        install -D /dev/stdin "$2"
}

# pack NAME
pack() {
    local root=$stage/$1
    mkdir -p "$root/DEBIAN" "$root/usr/share/doc/$1"
    {
        printf '%s\n\n' "Wappa may be used under the MIT licence, below, or the GNU GPL, version 2 only," \
            "which is in /usr/share/common-licenses/GPL-2."
        cat LICENSE-MIT
    } >"$root/usr/share/doc/$1/copyright"
    (cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
    {
        sed "s/@VERSION@/$version/g; s/@LIBRARIES@/$libraries/" packaging/control |
            awk -v RS= -v name="$1" '$2 == name'
        printf '%s\n' "Version: $version" "Architecture: amd64" "Maintainer: $maintainer" \
            "Section: admin" "Priority: optional" "Installed-Size: $(du -sk "$root/usr" | cut -f 1)"
    } >"$root/DEBIAN/control"
    dpkg-deb --root-owner-group -Zzstd --build "$root" "$out" >/dev/null
}

stage_release
stage_links
stage_modules
rm -rf "$out"
mkdir "$out"
for package in wappa{,-"$version",-dkms,-modules-"$version"}; do pack "$package"; done
printf '%s\n' "$out"/*.deb
