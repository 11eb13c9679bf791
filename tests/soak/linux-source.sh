#!/bin/bash
# The whole Linux source passes from each host to the other.
# timeout: 7200
# kernels: stable latest
set -euo pipefail
tarball=$("$LAB" linux-source)
exec bash tests/e2e/source-tree.sh "$tarball" 6G
