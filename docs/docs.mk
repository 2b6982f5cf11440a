# `make docs` writes docs/reference from the code. `make test` fails if that is stale.

.PHONY: docs

DOCUMENTED_PROGRAMS := aenv aenv-server aenv-blockd aenv-image aenv-cache aenv-gateway aenv-scheduler

docs: build
	rm -rf target/manual
	set -e; for program in $(DOCUMENTED_PROGRAMS); do target/debug/$$program --write-manual target/manual; done
	$(CARGO) run --quiet -p aenv-settings --example settings_page >target/manual/markdown/settings.md
	rm -f docs/reference/*.md
	cp target/manual/markdown/*.md docs/reference/
