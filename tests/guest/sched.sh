#!/bin/bash
# The scheduler host, CPU hotplug and the faults of policies. The three scripts share a boot.
# kernels: latest
# soak-kernels: latest
# vm: --sched sched/host/tests/faulty --take-turns --cpus 4
set -euo pipefail

install "${TARGET:?}/debug/examples/faulty-client" /usr/local/bin/client
for part in host hotplug faults; do
    echo "== $part"
    bash "tests/guest/sched/$part.sh"
done
