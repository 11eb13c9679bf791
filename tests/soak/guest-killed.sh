#!/bin/bash
# One image lives through many killed guests.
# timeout: 7200
# kernels: stable latest
exec bash tests/e2e/guest-killed.sh 20
