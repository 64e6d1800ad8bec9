PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# pip would take minutes to compile modules that are never imported. Python caches the others.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint docs benchmarks

demo: $(VENV)/.has-base
	$(BIN)/python examples/demo.py

# One thread each, or the two workers' libraries would contend for the cores.
test: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal -m slow

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(VENV)/.has-base
	$(BIN)/python docs/generate.py

BENCHMARKS := speed growth returns transfer transfer_shifts transfer_slip transfer_tasks \
	transfer_rows mentor mentor_growth sparse shards noisy chain sac_speed sac_returns sac_parts \
	offline large_log align align_deletion clipping pixels
BENCHMARKS_ON_DATA := preferences sentiment sepsis estimates bayes bayes_speed

benchmarks: $(VENV)/.has-benchmarks
	set -ex; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py; done
	$(if $(DATA),set -ex; for name in $(BENCHMARKS_ON_DATA); do $(BIN)/python benchmarks/$$name.py $(DATA); done)

$(VENV)/.has-base: setup.cfg constraints.txt
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable .
	touch $@

$(VENV)/.has-dev $(VENV)/.has-benchmarks: $(VENV)/.has-%: $(VENV)/.has-base
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable '.[$*]'
	touch $@
