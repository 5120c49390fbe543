PYTHON ?= python3
BIN := .venv/bin

.PHONY: example test lint benchmark

example: .venv/example.ready
	$(BIN)/enginebuild make -f examples/engines.yaml

test: .venv/test.ready
	$(BIN)/pytest -n auto --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/test.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/test.ready
	$(BIN)/python benchmarks/peers.py $(ARGS)

extras-example := torch,rtx
extras-test := hf,data,rtx,s3,ray,dev

.venv/%.ready: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$(extras-$*)]"
	touch $@
