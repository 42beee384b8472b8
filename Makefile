PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint bench

demo: .venv/.installed
	$(BIN)/spotsweep run examples/demo.yaml --on moto --interrupt 1

test: .venv/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow'

test-slow: .venv/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/cfn-lint infra/spotsweep_aws/template.yaml

bench: .venv/.installed
	$(BIN)/pip install -q -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/speed.py

.venv/.installed: pyproject.toml constraints.txt containers/spotsweep_worker/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev,postgres,ray]'
	touch $@
