# Making a release, installing it, and testing each way to deploy.

.PHONY: dist install uninstall cargo-install test-install test-install-lab test-deploy

# Name another folder to pack programs that are built already.
DIST_PROGRAMS ?= target/release
BUILD_IF_DEFAULT = $(if $(filter target/release,$(DIST_PROGRAMS)),release)

dist: needs-dist $(BUILD_IF_DEFAULT)
	scripts/dist $(DIST_PROGRAMS) target/dist

install: dist
	$(AS_ROOT) target/dist/install.sh $(INSTALL_FLAGS) target/dist

uninstall:
	$(AS_ROOT) deploy/install.sh --uninstall

# Installs the last commit as a user would, into a folder of the tests.
cargo-install: needs-build
	$(CARGO) install --locked --git "file://$(CURDIR)" --rev "$$(git rev-parse HEAD)" aenv --features programs \
		--force --root target/cargo-install --target-dir target/cargo-install/build $(CARGO_INSTALL_FLAGS)

WITH_PROGRAMS = AENV_TEST_PROGRAMS="$(abspath $(DIST_PROGRAMS))"

target/debian-host: | needs-server
	$(AS_ROOT) scripts/debian-host $@

test-install: needs-install assets $(BUILD_IF_DEFAULT) cargo-install target/debian-host $(VENV)/tests.installed
	scripts/install-minio target/tools
	$(WITH_PROGRAMS) $(AS_ROOT) $(PYTEST) -v -m install $(PYTEST_FLAGS)

# The release is packed out here, since that takes minutes on the lab host.
test-install-lab: needs-lab assets $(BUILD_IF_DEFAULT) target/debian-host $(VENV)/tests.installed
	COMPRESSION_LEVEL=1 scripts/dist $(DIST_PROGRAMS) target/lab-release
	AENV_TEST_RELEASE="$(CURDIR)/target/lab-release" $(WITH_PROGRAMS) LAB_TIMEOUT=$${LAB_TIMEOUT:-5400} \
		$(AS_ROOT) tests/lab/run $(VENV)/bin/pytest tests/test_install.py \
		-ra -p no:cacheprovider -v -s -k test_the_units $(PYTEST_FLAGS)

# The Helm chart, with Helm and a real Kubernetes API server, and its hooks with real nodes.
test-deploy: needs-test assets $(VENV)/tests.installed
	scripts/install-kubernetes target/tools
	$(AS_ROOT) $(VENV)/bin/pytest tests/test_deploy.py -ra -p no:cacheprovider $(PYTEST_FLAGS)
