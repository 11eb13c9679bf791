#!/bin/bash
# 200 damaged images in the kernel.
# timeout: 3600
# kernels: stable latest
exec bash tests/e2e/damaged.sh 50
