# `make fuzz` runs each target for FUZZ_SECONDS. It needs rustup and a C++ compiler, and is no part of CI.
# An input that fails is left in fuzz/artifacts, and the corpus in fuzz/corpus grows from run to run.

FUZZ_SECONDS ?= 30
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
# The parsers have no unsafe code, so overflow checks find more than a sanitizer would, and build sooner.
FUZZ_BUILD ?= --dev --sanitizer none
FUZZ_LIMITS = -max_total_time=$(FUZZ_SECONDS) -timeout=20 -rss_limit_mb=1024 -print_final_stats=1
FUZZ = PATH="$(CURDIR)/target/tools/bin:$$PATH" CARGO_TARGET_DIR=$(CURDIR)/target/fuzz cargo +nightly fuzz

.PHONY: fuzz fuzz-build

fuzz: fuzz-build
	@failed=; for target in $(FUZZ_TARGETS); do \
		AENV_FUZZ_CORPUS=fuzz/corpus/$$target $(FUZZ) run $(FUZZ_BUILD) $$target -- $(FUZZ_LIMITS) \
			|| failed="$$failed $$target"; \
	done; test -z "$$failed" || { echo "these targets failed:$$failed" >&2; exit 1; }

# The workspace's lock file, so that the same versions are fuzzed as are shipped.
fuzz-build:
	@cargo +nightly --version >/dev/null 2>&1 || { echo "installing Rust's nightly toolchain"; \
		rustup toolchain install nightly --profile minimal; }
	@$(FUZZ) --version >/dev/null 2>&1 || { echo "installing cargo-fuzz in target/tools"; \
		cargo install cargo-fuzz --locked --debug --root target/tools; }
	cp Cargo.lock fuzz/Cargo.lock
	$(FUZZ) build $(FUZZ_BUILD)
