BIN := .venv/bin
READY := .venv/.ready
NODE_READY := $(if $(shell command -v npm),clients/node/node_modules/.ready)

.PHONY: demo test lint protos benchmark gpu lock

demo: $(READY)
	$(BIN)/hedgerow run heston-call

test: $(READY) $(NODE_READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(READY) clients/node/node_modules/.ready
	scripts/check-lock
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/generate.py --check
	clients/node/node_modules/.bin/buf lint protos

protos: $(READY)
	$(BIN)/python protos/generate.py

# pfhedge asks for NumPy 1 but runs on NumPy 2.
benchmark: $(READY)
	$(BIN)/uv pip install --python .venv --quiet --constraint requirements-dev.lock jax optax
	$(BIN)/uv pip install --python .venv --quiet --no-deps pfhedge==0.23.0
	for part in $(or $(PARTS),features training end_to_end growth files operating quality published); do $(BIN)/python -m benchmarks.$$part || exit; done

gpu: $(READY)
	if command -v nvidia-smi >/dev/null; then $(BIN)/uv pip install --python .venv --quiet --constraint requirements-dev.lock 'jax[cuda13]' optax; fi
	$(BIN)/python -m benchmarks.devices

lock: $(READY)
	$(BIN)/uv pip compile pyproject.toml --group dev --universal --upgrade --no-header --no-annotate --quiet --output-file requirements-dev.lock

$(READY): requirements-dev.lock .python-version
	scripts/create-venv
	touch $@

clients/node/node_modules/.ready: clients/node/package-lock.json
	npm ci --silent --prefix clients/node
	touch $@
