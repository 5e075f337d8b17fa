PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-fast test-gpu gpu-wheels lint demo chaos bench catalogue schema lab

run: $(BIN)/preflight  ## Check this machine, all-reduce included
	$(BIN)/preflight check

test: lab  ## Every test. Those that need root or a GPU skip without
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-fast: $(BIN)/preflight  ## The quick tests, which need no lab
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not lab and not gpu and not slow'

test-gpu: | .wheels  ## Against a real driver, with this machine's torch; needs no network once .wheels is there
	PYTHON=$(PYTHON) tests/gpu/run $(RECORDINGS)

gpu-wheels .wheels:  ## What test-gpu installs; for another machine, add FOR="3.12 x86_64"
	PYTHON=$(PYTHON) tests/gpu/collect-wheels $(FOR)

lint: $(BIN)/preflight
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: lab  ## Check a lab that has a few planted faults
	$(BIN)/python -m tests.lab.demo

chaos: lab  ## Check 200 labs under random faults, and count what goes wrong
	$(BIN)/python -m tests.chaos --keep .lab/chaos

bench: lab  ## Time preflight beside its baselines
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.explain
	$(BIN)/python -m benchmarks.gate
	$(BIN)/python -m benchmarks.hangs
	$(BIN)/python -m benchmarks.watch
	$(BIN)/python -m benchmarks.burn
	$(BIN)/python -m benchmarks.fabric

catalogue: $(BIN)/preflight
	$(BIN)/python docs/generate.py catalogue > checks/README.md

schema: $(BIN)/preflight
	$(BIN)/python docs/generate.py schema > docs/report.schema.json

lab: $(BIN)/preflight
	tests/lab/install.sh

$(BIN)/preflight: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@
