# Each target sets up what it needs in $(VENV). On a GPU, add EXTRAS=cuda13 (or cuda12).
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=
PYTEST ?= --numprocesses=auto --maxprocesses=4 --dist=loadfile

BIN := $(VENV)/bin
# kernel-check pins its JAX and needs 4 GB, so it has its own environment unless VENV is given.
H100_VENV := $(if $(filter file,$(origin VENV)),.venv-h100,$(VENV))
H100_PYTHON ?= python3.12
KERNEL_SOURCES := $(wildcard mvjax/_src/native/*.h mvjax/_src/native/*.cc)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(KERNEL_SOURCES)
installed = $(VENV)/installed-$(1)-$(EXTRAS)

.PHONY: demo test test-floors test-quick test-slow test-rounding test-sklearn mutations lint
.PHONY: test-sanitised test-without-kernels bench kernel-check gpu-report reference

demo: $(call installed,progress)
	$(BIN)/python examples/demo.py

test: $(call installed,dev)
	$(BIN)/python -m pytest -q -m "not slow" $(PYTEST)

test-slow: $(call installed,dev)
	$(BIN)/python -m pytest -q -m slow $(PYTEST)

# What touches NumPy, scikit-learn and narwhals, on the oldest of each that pyproject.toml allows.
FLOORS = $(shell sed -nE 's/^ *"(numpy|scikit-learn|narwhals)>=([0-9.]+)",/\1==\2/p' pyproject.toml)
FLOOR_TESTS = tests/io/save tests/estimators tests/io/test_stream.py tests/io/test_arrays.py \
	tests/core/test_compiled.py tests/io/test_staging.py tests/moments/test_float_range.py

test-floors: .venv-floors/installed
	.venv-floors/bin/python -m pytest -q -m "not slow" $(PYTEST) $(FLOOR_TESTS) \
		--deselect tests/estimators/test_beside_scikit_learn.py::test_results  # scikit-learn 1.8 has other divisors

.venv-floors/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[dev]" $(FLOORS)
	touch $@

# The kernels' own tests, under GCC's AddressSanitizer and UBSan. Python leaks by design.
SANITISERS := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITISER_LIBRARIES = $(foreach name,libasan.so libstdc++.so,$(shell g++ -print-file-name=$(name)))

test-sanitised: .venv-sanitised/installed
	MVJAX_STRICT=1 LD_PRELOAD="$(SANITISER_LIBRARIES)" ASAN_OPTIONS=detect_leaks=0 \
		.venv-sanitised/bin/python -m pytest -q -m "not slow" --capture=sys tests/native

.venv-sanitised/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	CXX=g++ CXXFLAGS="$(SANITISERS) -O1" $(@D)/bin/python -m pip install --quiet --no-compile \
		--editable . --config-settings=cmake.build-type=None beartype hypothesis pytest
	touch $@

# The quick tests and the demo, on an install that found no compiler.
test-without-kernels: .venv-plain/installed
	MVJAX_STRICT= .venv-plain/bin/python -m pytest -q -m quick tests
	.venv-plain/bin/python examples/demo.py | grep "the native kernels were not built"

.venv-plain/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	MVJAX_STRICT=OFF CXX=false $(@D)/bin/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@

# About a minute: the layers, the main passes, and a little of the models.
test-quick: $(call installed,dev)
	$(BIN)/python -m pytest -q -m quick tests

# The other lanes turn XLA's optimisations off to compile sooner. Users' code rounds with them on.
test-rounding: $(call installed,dev)
	XLA_FLAGS= $(BIN)/python -m pytest -q -m rounding $(PYTEST)

# scikit-learn's own tests, on our classes. ONLY=naive_bayes narrows it to one file.
test-sklearn: $(call installed,dev)
	$(BIN)/python tests/sklearn_suite.py -q $(ONLY)

# The kernel's fault needs JAX 0.11.2 or later: add PYTHON=python3.13 VENV=.venv-newest.
mutations: $(call installed,dev)
	$(BIN)/python tests/mutations.py

lint: $(call installed,dev)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNEL_SOURCES)

# Rewrites the manual's figures. ONLY=standard narrows it to those sections of benchmarks.speed.
bench: $(call installed,bench)
	$(BIN)/python -m benchmarks.speed --publish $(ONLY)
ifndef ONLY
	$(BIN)/python -m benchmarks.accuracy --publish
	$(BIN)/python -m benchmarks.rank --publish
endif

# Compiles the default programs and every kernel for an H100, and needs no GPU. ONLY=class_sums
# narrows it to one pass.
kernel-check: $(H100_VENV)/h100-compiler
	$(H100_VENV)/bin/python -m benchmarks.h100_budgets $(ONLY)
	$(H100_VENV)/bin/python -m benchmarks.h100_kernels $(ONLY)

gpu-report: $(call installed,progress)
	$(BIN)/python -m benchmarks.gpu

reference: $(call installed,dev)
	$(BIN)/python docs/reference.py > docs/reference.md

$(call installed,%): $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --upgrade --editable ".[$*$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@

$(H100_VENV)/h100-compiler: pyproject.toml
	test -x $(@D)/bin/python || $(H100_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[cuda13]" "jax[cuda13]==0.11.2"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

comma := ,
