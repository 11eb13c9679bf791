#!/bin/bash
# A thousand upgrades on the server, and 200 in the kernel.
# timeout: 7200
# kernels: stable latest
exec bash tests/e2e/upgrades.sh 1000 200
