#!/bin/bash
# 10,000 images with damaged file data, on each host.
# timeout: 7200
exec bash tests/e2e/damaged-data.sh 10000 fuse direct kernel
