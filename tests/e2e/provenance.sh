#!/bin/bash
# provenance.sh [HOST PART...]: the provenance layer, its tracker and the queries, in the guest.
# By default each kernel runs one host, and the parts that concern only the queries run once.
# kernels: stable latest
set -euo pipefail
# shellcheck source=tests/suites/lib.sh
source tests/suites/lib.sh

if (($# == 0)); then
    case $KERNEL in
    stable) set -- kernel untracked tracked crowded switched_under_load c_project ;;
    latest) set -- fuse untracked tracked crowded switched_under_load careful_remakes ;;
    esac
fi
pack_project "$("$LAB" sample-source)"
new_disk 256M
in_guest --kernel "$KERNEL" -- provenance "$@"
