# Each target builds the virtual environment that it needs, under .venvs/.
PYTHON ?= python3
# The oldest versions have no wheels beyond Python 3.11.
OLDEST_PYTHON ?= $(shell for p in $(PYTHON) python3.11 python3.10; do \
	$$p -c 'import sys; sys.exit(sys.version_info >= (3, 12))' 2>/dev/null && echo $$p && break; done)
# annbatch, a peer in `make bench`, needs Python 3.12 or later.
ANNBATCH_PYTHON ?= $(shell for p in $(PYTHON) python3.12 python3.13 $$PYENV_ROOT/versions/*/bin/python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$p && break; done)
# What `make beside` compares with: the last release.
REVISION ?= 763b9bb

DEMO := .venvs/demo
NEWEST := .venvs/test
OLDEST := .venvs/oldest
ANNBATCH := .venvs/annbatch
TENSORFLOW := .venvs/tensorflow
MINIO := .venvs/minio

# Python compiles and keeps the few modules that are used. pip would compile all of torch and JAX.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = DIST_EXTRA_CONFIG=$(abspath $(@D))/build.cfg $(@D)/bin/python -m pip install -q --no-compile
# Each environment keeps the package's metadata to itself, so that two can be built at once.
VENV = -m venv $(@D) && printf '[egg_info]\negg_base = $(abspath $(@D))\n' > $(@D)/build.cfg

.PHONY: demo test lint test-newest test-loops test-jax test-oldest test-tensorflow minio bench scaling larger remote patches cold warm trainers beside soak notebooks pictures clean

demo: $(DEMO)/ready
	$(DEMO)/bin/python examples/digits.py

# The suites fill the cores by themselves, and BLAS threads would only spin beside them.
test: export OMP_NUM_THREADS = 1
test:
	$(MAKE) -j3 $(if $(filter output-sync,$(.FEATURES)),-O) test-newest test-oldest test-loops test-jax lint

lint: $(NEWEST)/ready
	$(NEWEST)/bin/ruff check .
	$(NEWEST)/bin/ruff format --check .
	$(NEWEST)/bin/mypy --strict ndbatch

test-newest: $(NEWEST)/ready
	$(NEWEST)/bin/python -m pytest -m "not jax" --ignore tests/loops -n 2 --dist worksteal

# The trainers are slow to import, and a process that has them is slow to fork.
test-loops: $(NEWEST)/ready
	$(NEWEST)/bin/python -m pytest -m "not jax" tests/loops

# A process that has started JAX cannot fork, so these have one of their own.
test-jax: $(NEWEST)/ready
	$(NEWEST)/bin/python -m pytest -m jax

test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/python -m pytest -m "not once"

# TensorFlow holds h5py to old versions, and once it is imported workers are not forked.
test-tensorflow: $(TENSORFLOW)/ready
	$(TENSORFLOW)/bin/python -m pytest tests/loops/test_keras_backends.py -k tensorflow

# The S3 server of the tests.
minio: $(MINIO)/bin/minio

bench: $(NEWEST)/bench $(OLDEST)/ready $(ANNBATCH)/ready
	$(NEWEST)/bin/python -m benchmarks --write

scaling: $(NEWEST)/bench $(ANNBATCH)/ready
	$(NEWEST)/bin/python -m benchmarks.scaling

larger: $(NEWEST)/bench
	$(NEWEST)/bin/python -m benchmarks.larger

remote: $(NEWEST)/bench
	$(NEWEST)/bin/python -m benchmarks.remote

patches: $(NEWEST)/bench
	$(NEWEST)/bin/python -m benchmarks.patches

cold: $(NEWEST)/bench
	$(NEWEST)/bin/python -m benchmarks.cold

warm: $(NEWEST)/bench
	$(NEWEST)/bin/python -m benchmarks.warm

trainers: $(NEWEST)/bench
	$(NEWEST)/bin/python -m benchmarks.trainers

beside: $(NEWEST)/bench
	$(NEWEST)/bin/python -m benchmarks.beside $(REVISION)

soak: $(DEMO)/ready
	$(DEMO)/bin/python -m benchmarks.soak

notebooks: $(NEWEST)/ready
	$(NEWEST)/bin/jupyter execute --inplace notebooks/*.ipynb

pictures: $(NEWEST)/ready
	$(NEWEST)/bin/python docs/pictures/draw.py

clean:
	rm -rf .venvs build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(MINIO)/bin/minio:
	micromamba create -q -y -p $(abspath $(MINIO)) -c conda-forge minio-server

$(DEMO)/ready: setup.cfg Makefile
	$(PYTHON) $(VENV)
	$(INSTALL) -e '.[demo]'
	touch $@

$(NEWEST)/ready: setup.cfg Makefile
	$(PYTHON) $(VENV)
	$(INSTALL) torch==2.13.0 -e '.[jax,remote,test,loops,inputs,lint]'
	touch $@

$(NEWEST)/bench: $(NEWEST)/ready
	$(INSTALL) torch==2.13.0 -e '.[bench]'
	touch $@

$(ANNBATCH)/ready: setup.cfg Makefile
	@test -n "$(ANNBATCH_PYTHON)" || { \
		echo "annbatch needs Python 3.12 or later. Name one with ANNBATCH_PYTHON=..."; exit 1; }
	$(ANNBATCH_PYTHON) $(VENV)
	$(INSTALL) -e . 'annbatch[zarrs,numba]'
	touch $@

$(TENSORFLOW)/ready: setup.cfg Makefile
	$(PYTHON) $(VENV)
	$(INSTALL) -e . tensorflow-cpu pytest pytest-timeout
	touch $@

$(OLDEST)/ready: setup.cfg Makefile
	@test -n "$(OLDEST_PYTHON)" || { \
		echo "The oldest versions need Python 3.10 or 3.11. Name one with OLDEST_PYTHON=..."; exit 1; }
	$(OLDEST_PYTHON) $(VENV)
	$(INSTALL) numpy==1.23.5 'scipy<1.12' 'h5py<3.12' -e '.[remote,test]'
	$(INSTALL) numpy==1.23.5 mxnet==1.9.1 \
		|| echo "MXNet has no build for this machine, so its tests will skip."
	touch $@
