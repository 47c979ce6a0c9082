# Each target sets up what it needs: the virtual environment, its packages and the build.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
PIP := $(RUN) -m pip --quiet --disable-pip-version-check
# The first that reads dependency groups was 25.1.
PINNED_PIP := pip==26.3.1
BUILD := install --no-build-isolation --no-deps -e .
CMAKE_DEFINES ?=
# ON makes compiler warnings errors.
TESTING ?= OFF
# The instruction sets to build; see cmake/instruction_sets.cmake.
ISAS ?= host
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# How many processes share the tests. With 0, pytest runs them itself.
PROCESSES ?= auto
PYTEST = -m pytest -q -n $(PROCESSES) --maxprocesses 8 --dist worksteal
SITE_PACKAGES = $$($(1)/bin/python -c "import sysconfig; print(sysconfig.get_path('platlib'))")
NATIVE_SOURCES = $(shell find ffi tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

# The tests start Python dozens of times, and each would compile jaxops again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-huge test-long test-programs test-hugging-face environment bench bench-inference lint format build clean

demo: build $(VENV)/.examples
	$(RUN) examples/digits.py

test: ISAS = test
test: build $(VENV)/.test
	$(RUN) $(PYTEST)

# Tensors of more than 2^31 values. One process, since each test takes up to 12 GB.
test-huge: build $(VENV)/.test
	JAXOPS_TEST_HUGE=1 $(RUN) -m pytest -q tests/robustness/test_size.py

# The differential tests on about 50,000 data sets, and many more random cases and programs.
test-long: test-programs $(VENV)/.test
	JAXOPS_TEST_SHAPES=12 JAXOPS_TEST_ROUNDS=20 JAXOPS_TEST_CASES=2000 \
	  $(RUN) $(PYTEST) tests/differential tests/core/test_random_shapes.py
	$(RUN) $(PYTEST) --whole -m sampled

# Random programs for each of the four drop-ins, and random spellings of attention.
FIRST_SEED ?= 0
COUNT ?= 1000
test-programs: build $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(RUN) -m tests.shipped.programs all $(FIRST_SEED) $(COUNT)
	$(RUN) -m tests.shipped.attention_programs $(FIRST_SEED) $(COUNT)

# Hugging Face's Flax models under ragged.vmap. Its older hub lacks the pytest plugin of ours.
test-hugging-face: build $(VENV)/.test
	$(PIP) install --upgrade --no-deps --target build/transformers --group transformers
	PYTHONPATH=build/transformers PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	  $(RUN) -m pytest -q tests/lifting/test_hugging_face.py

bench: build $(VENV)/.bench $(VENV)/.examples
	$(RUN) -m benchmarks $(ARGS)

bench-inference: build $(VENV)/.engines $(VENV)/.test
	$(PIP) install --no-deps --group openvino
	$(RUN) -m benchmarks --suites inference bfloat16_inference served texts $(ARGS)
	$(RUN) -m benchmarks.shipping
	$(RUN) -m benchmarks.bfloat16_error

lint: $(VENV)/.lint $(VENV)/.build $(VENV)/.test
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/clang-format --dry-run -Werror $(NATIVE_SOURCES)

format: $(VENV)/.lint
	$(RUN) -m ruff check --fix-only --quiet
	$(RUN) -m ruff format
	$(VENV)/bin/clang-format -i $(NATIVE_SOURCES)

build: $(VENV)/.build
	$(PIP) $(BUILD) -C build-dir=build/$(notdir $(VENV)) \
	  $(addprefix -C cmake.define.,JAXOPS_TESTING=$(TESTING) JAXOPS_CPU_ISAS=$(ISAS) $(CMAKE_DEFINES))

# Everything that the checks install. After this, targets can run side by side.
environment: $(addprefix $(VENV)/.,build test lint)

clean:
	rm -rf build dist $(VENV) $(VENV)-*

$(RUN):
	$(PYTHON) -m venv $(VENV)
	$(PIP) install $(PINNED_PIP)

# One stamp for each dependency group in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(RUN)
	$(PIP) install --group oldest --group $*
	touch $@

-include make/*.mk
