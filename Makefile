# Programs that the tests and benchmarks drive, by their Debian package names.
LAB_TOOLS = iproute2 util-linux mount haproxy nginx libnginx-mod-stream iperf3 iputils-ping
TEST_TOOLS = $(LAB_TOOLS) curl openssh-client openssh-server bind9-dnsutils dnsmasq-base \
	nftables openssl pebble postgresql python3 python3-pip etcd-server etcd-client systemd binutils \
	man-db libfaketime strace
INTEROP_TOOLS = $(TEST_TOOLS) squid nghttp2-proxy chromium dante-server git python3-socks prometheus
BENCH_TOOLS = $(LAB_TOOLS) wrk openssh-client openssh-server rsync curl bzip2 python3 python3-pip \
	pgbouncer postgresql squid nghttp2-proxy nghttp2-client kcptun nftables

PYTHON_FILES = crates/lab/*.py crates/lab/drivers/*.py

FUZZ_SECONDS = 30
SOAK_SECONDS = 1200
SEED = 1
# The commit of the last release.
RELEASE = 0441ea9
TARGET = $(or $(CARGO_TARGET_DIR),target)

PEERS = PATH="$(abspath $(TARGET))/tools/root/bin:$$PATH"

.PHONY: test interop lint lint-rust lint-others test-tools test-build compat deb soak bench chart fuzz

# Fetching the tools mostly waits for the network, so it runs beside the build. The tests mostly
# wait too, so several run on each core.
test:
	$(MAKE) --jobs 2 test-tools test-build
	cargo test --locked --workspace --tests -- --test-threads $$((4 * $$(nproc)))

# farspan with a browser, Prometheus, database drivers and other programs that are slow to run.
interop:
	scripts/tools $(INTEROP_TOOLS) bzip2
	scripts/peers curl masque pgx js drivers
	cargo test --locked --workspace --test interop -- --test-threads $$((2 * $$(nproc)))

test-tools: lint-others
	scripts/tools $(TEST_TOOLS)
	scripts/peers curl databases grpc

test-build: lint-rust
	MAKEFLAGS= cargo test --locked --workspace --tests --no-run

lint: lint-rust lint-others

lint-rust:
	@cargo fmt --version >/dev/null 2>&1 && cargo clippy --version >/dev/null 2>&1 \
		|| rustup component add rustfmt clippy
	cargo fmt --all --check
	MAKEFLAGS= cargo clippy --locked --workspace --all-targets --test compat --test interop -- --deny warnings

lint-others:
	scripts/tools curl bzip2
	scripts/peers masque pgx js ruff cargo-deny
	export $(PEERS); cd crates/lab/masque && test -z "$$(gofmt -l .)" && CGO_ENABLED=0 go vet .
	export $(PEERS); cd crates/lab/drivers/pgx && test -z "$$(gofmt -l .)" && CGO_ENABLED=0 go vet .
	$(PEERS) npm run --prefix sdk/js lint
	$(PEERS) npm run --prefix dashboard lint
	$(PEERS) npm run --prefix crates/lab/drivers/js lint
	export $(PEERS); ruff format --no-cache --check --line-length 100 $(PYTHON_FILES) && ruff check --no-cache $(PYTHON_FILES)
	scripts/bpf --check
	scripts/check-proto
	$(PEERS) cargo deny --locked check --hide-inclusion-graph licenses bans sources

compat:
	scripts/tools $(TEST_TOOLS)
	scripts/release $(RELEASE)
	FARSPAN_RELEASE=$(abspath $(TARGET))/release-$(RELEASE) cargo test --locked --workspace --test compat

deb:
	cargo build --locked --release
	scripts/deb $(TARGET)/release/farspan $(TARGET)

soak: test-tools
	SOAK_SECONDS=$(SOAK_SECONDS) SOAK_SEED=$(SEED) cargo test --locked --workspace --test e2e soak -- --nocapture

# `make bench ROW=udp` runs one row, and `ROW=links:long` one of the links. With `SKIP_PEERS=1`, the
# rows `links` and `download` measure only farspan.
bench:
	scripts/tools $(BENCH_TOOLS)
	scripts/peers masque databases
	test -x $(TARGET)/tools/root/bin/rathole || cargo install rathole@0.5.0 --root $(TARGET)/tools/root \
		--no-default-features --features server,client
	cargo build --locked --release --workspace --bin farspan --bin bench
	$(TARGET)/release/bench $(ROW)

chart:
	cargo run --locked --package farspan-lab --bin bench chart <docs/performance.md >docs/performance.svg

# Needs a nightly toolchain.
fuzz:
	cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
	for target in $$(cargo fuzz list); do \
		cargo +nightly fuzz run --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) || exit 1; \
	done
