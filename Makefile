PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml constraints.txt setup.py $(wildcard omnirt/kernels/cpu/*.[ch])

.PHONY: serve test lint

serve: .venv/.serve
	exec $(BIN)/omnirt serve $(ARGS)

test: .venv/.test
	$(BIN)/pytest $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.serve: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[voice]'
	touch $@

.venv/.test: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[voice,dev]'
	touch $@ .venv/.serve
