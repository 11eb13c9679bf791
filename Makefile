# Most targets first install what they need, on Debian or Ubuntu. Rust must be there already.

.PHONY: all try deb demo check test soak snapshots deps

all: deps
	@cargo build --release --locked --package wappa-cli --package wappa-lab --package wappa-track \
		--package wappa-preload --package wappa-sched-attach --lib --bins --example lab

# The quickest way to see Wappa work. It needs no VM, clang or kernel headers.
try:
	@scripts/install-deps.sh --fuse
	@cargo build --profile quick --locked --package wappa-cli
	@PATH="$$(realpath "$${CARGO_TARGET_DIR:-target}")/quick:$$PATH" scripts/try.sh

# PROFILE=dev is quicker to build, and slower to run.
deb: deps
	@packaging/deb.sh $(PROFILE)

demo: all
	@scripts/demo.sh

# With these three, ONLY="guest e2e" runs the tests whose names hold one of those words.
# `check` must not need root, so it installs nothing.
check:
	@scripts/test.sh check $(ONLY)

test soak: deps
	@scripts/test.sh $@ $(ONLY)

# After a change to the API, the command line or the JSON; see docs/reference/compatibility.md.
snapshots: export WAPPA_WRITE_SNAPSHOTS = yes
snapshots:
	@cargo test --quiet --package wappa-kept
	@cargo test --quiet --package wappa-kernel snapshot
	@cargo test --quiet --package wappa-cli --bin wappa --test cli snapshot

deps:
	@scripts/install-deps.sh
