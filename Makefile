# Each target first installs what it needs, on Debian or Ubuntu. Rust must be there already.

.PHONY: all deb demo test soak deps

all: deps
	@cargo build --release --locked --package wappa-cli --package wappa-lab --package wappa-track \
		--package wappa-preload --package wappa-sched-attach --lib --bins --example lab

# PROFILE=dev is quicker to build, and slower to run.
deb: deps
	@packaging/deb.sh $(PROFILE)

demo: all
	@scripts/demo.sh

# ONLY="guest e2e" runs the tests whose names hold one of those words.
test: deps
	@scripts/test.sh $(ONLY)

soak: deps
	@scripts/test.sh --soak $(ONLY)

deps:
	@scripts/install-deps.sh
