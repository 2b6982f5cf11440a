# Every target installs what it lacks, saying so first. Only steps that need root go through sudo, and
# cargo never does.

CARGO ?= cargo
# The tests and examples look for the programs here.
export CARGO_TARGET_DIR := $(CURDIR)/target

AS_ROOT := scripts/as-root
VENV := target/venv
PYTEST := $(VENV)/bin/pytest tests -ra -p no:cacheprovider
# A test mostly waits for one guest. The tests of a file share fixtures, so they stay together.
SEVERAL_AT_ONCE := --numprocesses 3 --dist loadfile
SHELL_SCRIPTS = .ci/run $(shell grep -rlE '^.!/bin/(ba)?sh' --exclude='*.py' deploy scripts tests launcher)

# The server takes any key only where no other machine can reach it.
DEV_FLAG = $(if $(filter 127.% localhost:% [::1]:%,$(or $(API_ADDR),127.0.0.1)),--dev)

.PHONY: build release envd assets start-server start-server-release demo test test-long test-lab lint
.PHONY: test-harnesses test-images-long test-gc-long test-gateway chaos chaos-lab chaos-cluster cluster-demo bench-cluster
.PHONY: bench bench-quick bench-programs bench-devices bench-devices-lab
.PHONY: bench-proxy bench-import bench-starts bench-scale bench-checkpoints bench-checkpoints-lab
.NOTPARALLEL:

build: needs-build envd
	$(CARGO) build --workspace
	install -C target/guest/envd target/debug/aenv-envd

release: needs-build envd
	$(CARGO) build --workspace --release
	install -C target/guest/envd target/release/aenv-envd

# envd is the guest's init, so it is static and optimised in every build.
envd: needs-build
	$(CARGO) rustc -p aenv-envd --bin envd --profile guest -- -C target-feature=+crt-static

start-server: needs-server build
	$(AS_ROOT) target/debug/aenv-server setup
	$(AS_ROOT) target/debug/aenv-server $(DEV_FLAG)

start-server-release: needs-server release
	$(AS_ROOT) target/release/aenv-server setup
	$(AS_ROOT) target/release/aenv-server $(DEV_FLAG)

demo: needs-demo build $(VENV)/tests.installed
	$(VENV)/bin/python examples/demo.py

cluster-demo: needs-cluster-demo build $(VENV)/tests.installed
	scripts/install-minio target/tools
	$(AS_ROOT) $(VENV)/bin/python -B examples/cluster_demo.py

# Tests boot the guest kernel, and the lab host has no network to fetch it. Setting up a throwaway home
# leaves the machine's assets behind.
assets: needs-server build
	$(AS_ROOT) sh -c 'home=$$(mktemp -d /var/tmp/aenv.XXXXXX) && trap "rm -rf $$home" EXIT && \
		target/debug/aenv-server setup --home $$home --store file://$$home/store'
	scripts/debian-oci target/images/debian-python

# The Rust tests that need root are marked `ignore`; cargo builds them, and only the runner is root.
test: needs-test assets $(VENV)/tests.installed
	scripts/install-minio target/tools
	scripts/install-clients target/clients
	$(CARGO) test --workspace
	$(CARGO) test --workspace --tests --config 'target."cfg(unix)".runner = ["$(CURDIR)/$(AS_ROOT)"]' -- --ignored
	PATH="$(CURDIR)/target/tools/bin:$$PATH" $(AS_ROOT) $(PYTEST) $(SEVERAL_AT_ONCE) -m 'not long and not harness and not install' $(PYTEST_FLAGS)

test-long: needs-test assets $(VENV)/tests.installed
	scripts/install-minio target/tools
	scripts/install-clients target/clients
	$(AS_ROOT) $(PYTEST) -m long $(PYTEST_FLAGS)

# The tests of what clients see, with a cluster in the place of their server.
test-gateway: needs-test assets $(VENV)/tests.installed
	scripts/install-clients target/clients
	$(AS_ROOT) $(PYTEST) --through-gateway -m 'not long and not harness and not lab' $(PYTEST_FLAGS)

test-harnesses: needs-test assets $(VENV)/tests.installed
	scripts/install-clients target/clients harnesses
	$(AS_ROOT) $(PYTEST) -m harness $(PYTEST_FLAGS)

test-lab: needs-lab assets $(VENV)/tests.installed
	LAB_TIMEOUT=$${LAB_TIMEOUT:-5400} $(AS_ROOT) tests/lab/run $(PYTEST) -v -m lab $(PYTEST_FLAGS)

CHAOS = AENV_CHAOS_OPERATIONS=$(OPERATIONS) AENV_CHAOS_FAULTS=$(FAULTS) AENV_CHAOS_SEED=$(SEED) AENV_CHAOS_SECONDS=$(SECONDS)
OPERATIONS ?= 2000
FAULTS ?= 100
SEED ?= 1
SECONDS ?= 7200

chaos: needs-test assets $(VENV)/tests.installed
	scripts/install-minio target/tools
	$(AS_ROOT) env $(CHAOS) $(PYTEST) -s -k test_chaos $(PYTEST_FLAGS)

chaos-lab: SECONDS = 43200
chaos-lab: needs-lab assets $(VENV)/tests.installed
	scripts/install-minio target/tools
	$(AS_ROOT) env LAB_TIMEOUT=$$(($(SECONDS) + 3600)) $(CHAOS) tests/lab/run $(PYTEST) -s -k test_chaos -m lab $(PYTEST_FLAGS)

chaos-cluster: OPERATIONS = 500
chaos-cluster: FAULTS = 45
chaos-cluster: needs-test assets $(VENV)/tests.installed
	scripts/install-minio target/tools
	$(AS_ROOT) env $(CHAOS) $(PYTEST) -s -k test_cluster_chaos $(PYTEST_FLAGS)

# The random tests of imports and exports, with many more seeds, and those that move gigabytes.
test-images-long: needs-test
	AENV_TEST_SEEDS=2000 $(CARGO) test -p aenv-importer --test images --features long-tests \
		--config 'target."cfg(unix)".runner = ["$(CURDIR)/$(AS_ROOT)"]' -- --include-ignored random large::

test-gc-long: needs-build
	AENV_TEST_SEEDS=1000 $(CARGO) test -p aenv-registry-cache --test collection random -- --nocapture

bench-programs: needs-bench assets release $(VENV)/tests.installed $(VENV)/benches.installed
	scripts/install-minio target/tools
	$(CARGO) build --release --workspace --examples

bench: bench-programs
	$(AS_ROOT) $(VENV)/bin/python -B benches/suite.py $(BENCH_FLAGS)

bench-quick: bench-programs
	$(AS_ROOT) $(VENV)/bin/python -B benches/suite.py --quick $(BENCH_FLAGS)

bench-devices: bench-programs
	$(AS_ROOT) python3 -B benches/devices.py $(BENCH_FLAGS)

bench-devices-lab: needs-lab bench-programs
	LAB_TIMEOUT=$${LAB_TIMEOUT:-86400} $(AS_ROOT) tests/lab/run python3 -B benches/devices.py $(BENCH_FLAGS)

bench-import: needs-bench-import
	$(CARGO) build --release -p aenv-storage-tools --bin aenv-image
	$(AS_ROOT) python3 -B benches/import.py

bench-starts: needs-bench-scale needs-bench-import assets release $(VENV)/tests.installed
	scripts/install-minio target/tools
	$(AS_ROOT) $(VENV)/bin/python -B benches/starts.py $(BENCH_FLAGS)

bench-proxy: assets release
	$(AS_ROOT) python3 -B benches/proxy.py $(BENCH_FLAGS)

bench-scale: needs-bench-scale assets release
	scripts/install-minio target/tools
	$(CARGO) build --release --workspace --example scale
	$(AS_ROOT) python3 -B benches/scale.py $(BENCH_FLAGS)

bench-cluster: needs-cluster-demo assets release
	scripts/install-minio target/tools
	$(CARGO) build --release --workspace --example scheduling
	$(AS_ROOT) env PYTHONPATH=examples python3 -B benches/cluster.py $(BENCH_FLAGS)

bench-checkpoints: bench-programs
	$(AS_ROOT) python3 -B benches/checkpoints.py $(BENCH_FLAGS)

bench-checkpoints-lab: needs-lab bench-programs
	LAB_TIMEOUT=$${LAB_TIMEOUT:-86400} $(AS_ROOT) tests/lab/run python3 -B benches/checkpoints.py $(BENCH_FLAGS)

lint: needs-lint $(VENV)/tests.installed $(VENV)/scripts.installed
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets -- -D warnings
	$(VENV)/bin/ruff check --extend-exclude target
	$(VENV)/bin/ruff format --check --exclude target
	$(VENV)/bin/mypy --strict --exclude '(^|/)(tests|target)/' .
	scripts/lint-typescript target/typescript
	shellcheck $(SHELL_SCRIPTS)

include deploy/deploy.mk fuzz/fuzz.mk
include docs/docs.mk

needs-%:
	@scripts/install-packages $*

$(VENV)/bin/pip:
	python3 -m venv $(VENV)

$(VENV)/%.installed: %/requirements.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
