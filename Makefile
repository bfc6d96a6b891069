PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test bench

demo: $(VENV)/installed
	$(BIN)/plannable demo tworoom --out runs/demo --overwrite

test: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadgroup

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.16.0
	$(BIN)/pip install -q -e ".[codecs,cube,dev,lance,pretrained,serve]"
	$(BIN)/pip install -q --no-deps ogbench dm_control
	touch $@

# The peer needs torchvision, so both sides run in an environment of their own.
BENCH_VENV ?= .venv-bench

bench: $(BENCH_VENV)/installed
	$(BENCH_VENV)/bin/python -m benchmarks $(ONLY)

$(BENCH_VENV)/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install -q -r benchmarks/requirements.txt -e .
	touch $@
