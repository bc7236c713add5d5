IS_SUPPORTED := -c "import sys; sys.exit(sys.version_info < (3, 14))"
# The version in .python-version comes first, as the GPU's libraries have builds for it.
PYTHON ?= $(shell for python in python$$(cat .python-version) python3.15 python3; do \
	$$python $(IS_SUPPORTED) 2>/dev/null && break; done; echo $$python)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL_GENSIM := $(BIN)/python -m pipelines.benchmarks.gensim_peer
CHECK_VENV := $(BIN)/python $(IS_SUPPORTED) || { echo "$(VENV) has a Python older than 3.14: remove it" >&2; exit 1; }

.PHONY: demo test test-oldest gensim lint study bench bench-gpu bench-scaling docs clean

demo: $(VENV)/.installed
	$(BIN)/python -m pipelines.demo

# The test processes fill the cores, so more threads in each would only wait on one another.
# Every kernel checks its bounds here, and so is cached apart from those that users run.
# Hundreds of processes start, so they keep their bytecode, and tests/startup spares them more.
# Where gensim cannot be installed, its tests skip.
test: $(VENV)/.ready
	@$(INSTALL_GENSIM) || true
	OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(abspath $(VENV))/kernels \
		PYTHONDONTWRITEBYTECODE= PYTHONPATH=$(CURDIR)/tests/startup DASK_CONFIG=$(CURDIR)/tests/startup \
		$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

# Each requirement of setup.cfg at its lower bound, in an environment of its own.
test-oldest:
	mkdir -p build
	sed -n '/^install_requires/,/^$$/{s/\[.*\]//;s/>=/==/p}' setup.cfg > build/oldest.txt
	$(MAKE) test VENV=build/oldest PIP_OPTIONS="--constraint build/oldest.txt"

gensim: $(VENV)/.installed
	$(INSTALL_GENSIM)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

study: $(VENV)/.installed
	$(BIN)/python -m pipelines.minibatch_study $(ARGS)

bench: $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	@$(INSTALL_GENSIM) || true
	$(BIN)/python -m pipelines.benchmarks $(ARGS)

bench-gpu: $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --editable ".[gpu]"
	$(BIN)/python -m pipelines.benchmarks.gpu $(ARGS)

bench-scaling: $(VENV)/.installed
	$(BIN)/python -m pipelines.benchmarks.scaling $(ARGS)

docs: $(VENV)/.ready
	$(BIN)/python -m sphinx --fail-on-warning docs build/site

clean:
	rm -rf $(VENV) build dist out *.egg-info

$(BIN)/pip:
	@$(PYTHON) $(IS_SUPPORTED) || { echo "dasktrain needs Python 3.14 or newer: make PYTHON=/path/to/python3.14" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg pyproject.toml | $(BIN)/pip
	@$(CHECK_VENV)
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --editable .
	touch $@

$(VENV)/.ready: setup.cfg pyproject.toml | $(BIN)/pip
	@$(CHECK_VENV)
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --editable ".[test]"
	touch $(VENV)/.installed $@
