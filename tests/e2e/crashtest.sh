#!/bin/bash
# A seeded slice of the crash explorer's workloads, and what the command refuses.
set -euo pipefail
# shellcheck source=tests/guest/lib.sh
source tests/guest/lib.sh

refused 'has no disk' wappa crashtest --fs memfs
refused "name a crate's directory" wappa crashtest --fs nofs
refused 'unknown mount option' wappa crashtest -o colour=red
refused 'ordered or cow' wappa crashtest -o data=journal
refused 'too small' wappa crashtest --disk-mib 1
refused 'picks no workload' wappa crashtest --one-in 4000000000

wappa crashtest --threads 1 --depth 1 --long 4
wappa crashtest --threads 1 --one-in 200
wappa crashtest --threads 1 --one-in 400 --seed 1 -o data=cow
wappa crashtest --threads 1 --one-in 400 --seed 2 --fs wappafs-prov
wappa crashtest --threads 1 --one-in 400 --seed 3 --format 1
wappa crashtest --threads 1 --one-in 400 --seed 4 --format 1 --upgrade-format
