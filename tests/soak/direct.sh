#!/bin/bash
# Under `wappa run`: all of pjdfstest, longer runs of fsx, 500 killed servers and 300 upgrades.
# timeout: 7200
exec bash tests/e2e/direct.sh 50000 500 300 .
