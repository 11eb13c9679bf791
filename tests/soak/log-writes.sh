#!/bin/bash
# Enough real writes for the log to wrap.
# timeout: 3600
# kernels: stable latest
exec bash tests/e2e/log-writes.sh 400
