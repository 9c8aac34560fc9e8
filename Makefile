# Each target builds the virtual environment that it needs, under .venvs/.
PYTHON ?= python3
# The oldest versions have no wheels beyond Python 3.11.
OLDEST_PYTHON ?= $(shell for p in $(PYTHON) python3.11 python3.10; do \
	$$p -c 'import sys; sys.exit(sys.version_info >= (3, 12))' 2>/dev/null && echo $$p && break; done)

DEMO := .venvs/demo
NEWEST := .venvs/test
OLDEST := .venvs/oldest

.PHONY: demo test lint test-newest test-oldest bench soak notebooks clean

demo: $(DEMO)/ready
	$(DEMO)/bin/python examples/digits.py

test: lint test-newest test-oldest

lint: $(NEWEST)/ready
	$(NEWEST)/bin/ruff check .
	$(NEWEST)/bin/ruff format --check .
	$(NEWEST)/bin/mypy --strict ndbatch

test-newest: $(NEWEST)/ready
	$(NEWEST)/bin/python -m pytest

test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/python -m pytest

bench: $(NEWEST)/ready $(OLDEST)/ready
	$(NEWEST)/bin/python -m pip install -q torch==2.13.0 -e '.[bench]'
	$(NEWEST)/bin/python -m benchmarks --write

soak: $(DEMO)/ready
	$(DEMO)/bin/python -m benchmarks.soak

notebooks: $(NEWEST)/ready
	$(NEWEST)/bin/jupyter execute --inplace notebooks/*.ipynb

clean:
	rm -rf .venvs build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(DEMO)/ready: setup.cfg Makefile
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install -q -e '.[demo]'
	touch $@

$(NEWEST)/ready: setup.cfg Makefile
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install -q torch==2.13.0 -e '.[jax,test,loops,lint]'
	touch $@

$(OLDEST)/ready: setup.cfg Makefile
	@test -n "$(OLDEST_PYTHON)" || { \
		echo "The oldest versions need Python 3.10 or 3.11. Name one with OLDEST_PYTHON=..."; exit 1; }
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install -q numpy==1.23.5 'scipy<1.12' 'h5py<3.12' -e '.[test]'
	$(OLDEST)/bin/python -m pip install -q numpy==1.23.5 mxnet==1.9.1 \
		|| echo "MXNet has no build for this machine, so its tests will skip."
	touch $@
