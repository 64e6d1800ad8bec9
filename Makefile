PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# pip would take minutes to compile modules that are never imported. Python caches the others.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs benchmarks

demo: $(VENV)/.has-base
	$(BIN)/python examples/demo.py

# One thread each, or the two workers' libraries would contend for the cores.
test: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict trl_unlearn
	$(BIN)/lint-imports

docs: $(VENV)/.has-base
	$(BIN)/python docs/generate.py

benchmarks: $(VENV)/.has-benchmarks
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/returns.py
	$(BIN)/python benchmarks/transfer.py
	$(BIN)/python benchmarks/transfer_shifts.py
	$(BIN)/python benchmarks/transfer_slip.py
	$(BIN)/python benchmarks/transfer_tasks.py
	$(BIN)/python benchmarks/transfer_rows.py
	$(BIN)/python benchmarks/mentor.py
	$(BIN)/python benchmarks/mentor_growth.py
	$(BIN)/python benchmarks/sparse.py
	$(BIN)/python benchmarks/shards.py
	$(BIN)/python benchmarks/noisy.py
	$(if $(DATA),$(BIN)/python benchmarks/preferences.py $(DATA))
	$(if $(DATA),$(BIN)/python benchmarks/sepsis.py $(DATA))
	$(if $(DATA),$(BIN)/python benchmarks/bayes.py $(DATA))
	$(if $(DATA),$(BIN)/python benchmarks/bayes_speed.py $(DATA))

$(VENV)/.has-base: setup.cfg constraints.txt
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable .
	touch $@

$(VENV)/.has-dev $(VENV)/.has-benchmarks: $(VENV)/.has-%: $(VENV)/.has-base
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable '.[$*]'
	touch $@
