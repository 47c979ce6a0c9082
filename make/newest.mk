# The tests that face JAX, on newer versions of it, which need Python 3.12. They run on a wheel,
# which is built on the oldest jaxlib's headers.
NEWEST := .venv-newest
NEWEST_RUN := $(abspath $(NEWEST))/bin/python
NEWEST_PIP := $(NEWEST_RUN) -m pip --quiet --disable-pip-version-check
# pyenv's shim for a version that is not selected exists but fails, so ask pyenv first.
NEWEST_PYTHON ?= $(or $(shell pyenv prefix 3.12 2>/dev/null | sed 's|$$|/bin/python|'),python3.12)
# The others check the kernels' arithmetic and threads, which do not change with JAX.
NEWEST_TESTS ?= tests/transforms tests/dropin tests/whole_model tests/flax_modules tests/shipped \
  tests/test_docs.py tests/robustness/test_memory.py::test_freed_memory_is_kept \
  tests/robustness/test_memory.py::test_freed_memory_is_kept_with_the_default_malloc \
  $(addprefix tests/core/test_,$(addsuffix .py,channels_first complex errors lod lowering)) \
  $(addprefix tests/layers/test_,$(addsuffix .py,batch_norm batch_norm_modules batches ragged_layers)) \
  $(addprefix tests/lifting/test_,calls.py layers.py sequences.py) $(addprefix tests/freezing/test_,contract.py libraries.py like_jit.py) tests/saving
# Every test runs, on one of its parameters, which depends on the version.
NEWEST_OPTIONS ?= --sample 1 --ignore tests/flax_modules/test_digits.py \
  --ignore tests/shipped/test_planted_faults.py
# The minor version between the oldest and the newest. It goes first on the same environment's path.
MIDDLE := $(abspath $(NEWEST))/middle
TESTED_WHEEL := build/tested-wheel

.PHONY: test-middle test-newest test-latest installed-wheel tested-wheel newest-packages latest-packages

test-middle: JAX_PATH = $(MIDDLE)
# Whatever is newest today, which may be broken through no fault of ours.
test-latest: latest-packages
test-latest: NEWEST_OPTIONS =

# They run in a copy of the tree without jaxops/, which would hide the installed package.
test-middle test-newest test-latest: installed-wheel
	rm -rf build/$@ && mkdir -p build/$@
	cp -R $(filter-out jaxops build dist,$(wildcard *)) build/$@
	cd build/$@ && export PYTHONPATH=$(JAX_PATH) PYTEST_ADDOPTS='$(NEWEST_OPTIONS)' && \
	  $(NEWEST_RUN) -c "import jax, jaxops; print(jax.__version__, jaxops.__file__)" && \
	  $(NEWEST_RUN) $(PYTEST) $(NEWEST_TESTS)

installed-wheel: tested-wheel
	$(NEWEST_PIP) install --force-reinstall --no-deps $(TESTED_WHEEL)/*.whl

# It is built from the sdist. The kernels do not depend on Python, so it takes those of `make build`;
# `make test-package` compiles the sdist's.
tested-wheel: ISAS = test
tested-wheel: build newest-packages
	rm -rf $(TESTED_WHEEL)
	$(NEWEST_RUN) -m build --outdir $(TESTED_WHEEL) \
	  -C cmake.define.JAXOPS_BUILT_KERNELS=$(call SITE_PACKAGES,$(VENV))/jaxops \
	  $(addprefix -C cmake.define.,JAXOPS_TESTING=$(TESTING) JAXOPS_CPU_ISAS=host $(CMAKE_DEFINES))
	$(call REPAIR,$(NEWEST),$(TESTED_WHEEL))

newest-packages: $(NEWEST)/.packages $(MIDDLE)/.packages

$(MIDDLE)/.packages: pyproject.toml $(NEWEST)/.packages
	$(NEWEST_PIP) install --no-compile --no-deps --upgrade --target $(MIDDLE) --group middle
	touch $@

$(NEWEST)/.packages: pyproject.toml | $(NEWEST)/bin/python
	$(NEWEST_PIP) install --no-compile --group newest --group test --group dist
	touch $@

latest-packages: newest-packages
	$(NEWEST_PIP) install --upgrade $$($(NEWEST_RUN) -m pip freeze --exclude jaxops | cut -d= -f1)
	rm $(NEWEST)/.packages

$(NEWEST)/bin/python:
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST_PIP) install $(PINNED_PIP)
