BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-unit test-integration test-e2e setup lint protos lock

demo: setup
	@$(BIN)/aida demo

test: lint
	@PYTHON="$(PYTHON)" scripts/setup --tests
	$(PYTEST)

test-unit test-integration: setup
	$(PYTEST) tests/$(@:test-%=%)

test-e2e:
	@PYTHON="$(PYTHON)" scripts/setup --tests
	$(PYTEST) tests/e2e

setup:
	@PYTHON="$(PYTHON)" scripts/setup

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint protos

protos: setup
	$(BIN)/python protos/generate.py

# After changing dependencies in pyproject.toml. Torch is locked without its build, such as +cpu.
lock:
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --editable '.[all]' --group dev
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > requirements.lock
