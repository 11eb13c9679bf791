# The tests and the kernel host's benchmark on a public runner that has KVM.
# This workflow has not been run yet.
name: kvm
on:
  push:
    branches: [main]
  workflow_dispatch:
permissions:
  contents: read

jobs:
  kvm:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - name: Let this user open /dev/kvm
        run: sudo chown "$USER" /dev/kvm
      - name: Install Rust
        run: rustup update stable && rustup default stable && rustup component add clippy rustfmt
      - name: Test
        run: .ci/run
      - name: Check that the guests used KVM
        run: grep -qx yes ~/.cache/wappa/kvm-boots
      - name: Measure
        run: make && target/release/wappa bench --report target/report.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: |
            target/report.html
            target/test-logs
