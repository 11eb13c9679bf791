#!/bin/bash
# Overwrites of every kind, until 3,000 have had an effect.
# timeout: 3600
exec bash tests/e2e/overwrite.sh --effects 3000
