PYTHON ?= python3
NEWER_PYTHON ?= python3.12
COLAB_PYTHON ?= python3.13
BIN := .venv/bin
PYTEST := -m pytest --numprocesses 2 --dist loadfile
REQUIREMENTS := tests/requirements
PINS := $(filter-out %-2.18.txt,$(wildcard $(REQUIREMENTS)/*.txt))
EXTRA_TESTS := $(patsubst $(REQUIREMENTS)/extra/%.txt,test-%,$(wildcard $(REQUIREMENTS)/extra/*.txt))
NEWER_TESTS := $(filter-out test-colab,$(EXTRA_TESTS))

.PRECIOUS: .venv-%/test-installed
.PHONY: lab test test-core test-device test-frameworks test-all $(EXTRA_TESTS) lint bench notebooks browser

lab: .venv/lab-installed .venv/package.json ## Set up, and open the tour in JupyterLab
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) --notebook-dir=. $(LAB_OPTIONS) notebooks/tour.ipynb

test: test-core test-frameworks test-device ## The tests for every commit

test-core: .venv-core/test-installed ## Diagnosis, pictures and files, in an environment with no framework
	.venv-core/bin/python -m pytest -m "not slow" tests/core

test-frameworks: .venv/test-installed browser
	$(BIN)/python $(PYTEST) -m "not slow" --ignore tests/core

test-device: .venv/test-installed ## PyTorch on a device that is not the CPU, in a process of its own
	@sh .ci/need g++
	$(BIN)/python -m pytest -m "not slow" tests/device tests/contract

test-all: .venv/test-installed .venv-tf218/test-installed browser ## Also the slow tests, other versions and PyMC
	$(BIN)/python $(PYTEST)
	@sh .ci/need g++
	$(BIN)/python -m pytest tests/device tests/contract
	.venv-tf218/bin/python $(PYTEST) tests/backends/tensorflow
	@if $(NEWER_PYTHON) -c '' 2>/dev/null; then $(MAKE) $(NEWER_TESTS); \
	else echo "Left out: $(NEWER_TESTS). They need Python 3.12, as in NEWER_PYTHON=python3.12"; fi
	@if $(COLAB_PYTHON) -c '' 2>/dev/null; then $(MAKE) test-colab; \
	else echo "Left out: test-colab. It needs Python 3.13, as in COLAB_PYTHON=python3.13"; fi

.venv-colab/test-installed: override NEWER_PYTHON = $(COLAB_PYTHON)
test-colab: .venv-colab/test-installed ## TensorFlow, PyTorch and the magics, with the versions that Google Colab has
	.venv-colab/bin/python $(PYTEST) -m "not slow" tests/contract tests/backends/tensorflow tests/backends/torch \
		tests/frontends/magics tests/rehearsal -k "not (jax or flax or orbax or paddle or pytensor)"
	.venv-colab/bin/python -m pytest tests/test_versions.py -k "not (paddle or pytensor)"

test-pymc: .venv-pymc/test-installed
	.venv-pymc/bin/python -m pytest tests/backends/pytensor/test_pymc.py

$(filter test-jax-%,$(EXTRA_TESTS)): test-%: .venv-%/test-installed
	.venv-$*/bin/python $(PYTEST) -m "not slow" tests/backends/jax tests/contract -k "not (tensorflow or torch or paddle or pytensor)"

$(filter test-torch-%,$(EXTRA_TESTS)): test-%: .venv-%/test-installed
	.venv-$*/bin/python $(PYTEST) -m "not slow" tests/backends/torch tests/contract -k "not (tensorflow or jax or paddle or pytensor)"

lint: .venv/test-installed node_modules/.package-lock.json ## Style, types, import directions, and a fresh bundle
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run check

bench: .venv/test-installed ## Every benchmark; one that fails does not hide the others
	@status=0; for script in benchmarks/[a-z]*.py; do echo "== $$script"; $(BIN)/python $$script || status=1; done; exit $$status

notebooks: .venv/test-installed ## Run the notebooks and store their outputs
	$(BIN)/python tests/notebook_runs.py

browser:
	@sh .ci/need chromium rsvg-convert fonts

.venv/bin/pip .venv-core/bin/pip .venv-tf218/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gradviz needs Python 3.11 or newer: run make PYTHON=python3.11")'
	@PYTHON=$(PYTHON) sh .ci/need venv
	$(PYTHON) -m venv $(@:/bin/pip=)

# Without it Node reads JupyterLab's own scripts by the rules of our package.json, and the start prints a stack trace.
.venv/package.json: | .venv/bin/pip
	@echo '{"type": "commonjs"}' > $@

.venv/lab-installed: pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --editable ".[tensorflow,lab]"
	@touch $@

.venv/test-installed: pyproject.toml $(PINS) | .venv/bin/pip
	$(BIN)/pip install --editable ".[lab]" $(addprefix --requirement ,$(filter %.txt,$^))
	@touch $@

.venv-core/test-installed: pyproject.toml | .venv-core/bin/pip
	.venv-core/bin/pip install --editable . hypothesis pytest
	@touch $@

.venv-tf218/test-installed: pyproject.toml $(REQUIREMENTS)/tensorflow-2.18.txt | .venv-tf218/bin/pip
	.venv-tf218/bin/pip install --editable . --requirement $(filter %.txt,$^) hypothesis pytest pytest-xdist scikit-learn
	@touch $@

.venv-%/test-installed: pyproject.toml $(REQUIREMENTS)/extra/%.txt
	$(NEWER_PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --editable . --requirement $(filter %.txt,$^) hypothesis pytest pytest-xdist
	@touch $@

node_modules/.package-lock.json: package-lock.json
	@sh .ci/need npm
	npm ci
