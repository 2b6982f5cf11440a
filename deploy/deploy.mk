# `make test-deploy` checks the Helm chart with Helm and a real Kubernetes API server, and its hooks with real nodes.

.PHONY: test-deploy

test-deploy: needs-test assets $(VENV)/tests.installed
	scripts/install-kubernetes target/tools
	$(AS_ROOT) $(VENV)/bin/pytest tests/test_deploy.py -ra -p no:cacheprovider $(PYTEST_FLAGS)
