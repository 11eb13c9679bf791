#!/bin/bash
# lockdep.sh [TEST...]: the kernel host's tests, on a kernel that checks the order of locks. Debian has
# no such kernel, so this builds one.
# timeout: 14400
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh
(($#)) || set -- kernel-files checksums subvolumes kernel-stack kernel-operating kernel-recovery \
    upgrade-failures directories

top=$target/suites/lockdep

step "building the kernel"
scripts/install-deps.sh bc bison flex zstd
if [[ ! -d $top/source ]]; then
    mkdir -p "$top/partial"
    tar --extract --file "$("$LAB" linux-source)" --strip-components 1 -C "$top/partial"
    mv "$top/partial" "$top/source"
fi
make=(make --silent -C "$top/source" --jobs "$(nproc)")
"${make[@]}" allnoconfig KCONFIG_ALLCONFIG="$PWD/tests/suites/lockdep.config"
same "settings that did not take" "$(grep ^CONFIG tests/suites/lockdep.config | grep -Fvxf "$top/source/.config")" ""
"${make[@]}" bzImage modules
"${make[@]}" modules_install INSTALL_MOD_PATH="$top" DEPMOD=true
install -CD "$top/source/arch/x86/boot/bzImage" "$top/boot/vmlinuz-$("${make[@]}" kernelrelease)"
INSTALLED_KERNEL=$(echo "$top"/lib/modules/*)
export INSTALLED_KERNEL

step "lockdep sees Rust's locks"
new_disk 16M
refused "possible circular locking dependency" wappa vm --installed-kernel "$INSTALLED_KERNEL" \
    --disk "$SCRATCH/disk" --fs hosts/kernel/tests/probefs --timeout 10m -- \
    sh -c 'mount -t probefs /dev/vda /mnt && getfattr -n user.lock-in-both-orders /mnt'

for test; do scripts/run-test.sh "guest/$test@lockdep"; done | tee "$SCRATCH/verdicts"
same "tests that passed" "$(grep -c ^PASS "$SCRATCH/verdicts")" $#
