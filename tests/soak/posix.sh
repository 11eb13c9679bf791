#!/bin/bash
# pjdfstest and a short fsx on both hosts, with and without provenance.
# kernels: stable latest
# timeout: 3600
exec bash tests/e2e/posix.sh {wappafs,wappafs-prov,dirfs,dirfs-prov}:{kernel,fuse}
