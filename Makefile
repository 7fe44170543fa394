PYTHON ?= python3
PLATFORM ?= emu
ifeq ($(PLATFORM),npu)
# torch-npu pins torch and needs its CPU build, so a card has an environment of its own.
CANN ?= $(if $(findstring -9.0,$(realpath $(ASCEND_HOME_PATH))),9.0,9.1)
VENV ?= .venv-cann$(CANN)
TORCH_9.0 := torch==2.9.0+cpu torch-npu==2.9.0.post2
TORCH_9.1 := torch==2.12.0+cpu torch-npu==2.12.0 'pybind11>=2.13.6'
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
TORCH := $(or $(TORCH_$(CANN)),$(error CANN must be 9.0 or 9.1)) numpy pyyaml setuptools --extra-index-url $(TORCH_INDEX)
EXTRA := dev-base
else
# PYPTO names a source tree of another release, which gets an environment of its own.
VENV ?= .venv$(addprefix -,$(notdir $(abspath $(PYPTO))))
EXTRA := dev
TORCH := torch==2.13.0
endif
BIN := $(VENV)/bin
PLUGINS := $(wildcard plugins/* examples/*)
INSTALLED := $(VENV)/installed
PYTEST := $(BIN)/pytest --platform $(PLATFORM) --numprocesses $(if $(filter npu,$(PLATFORM)),0,2) --dist worksteal

.PHONY: run install test test-all doctor lint card card-tools

run: $(INSTALLED)
	$(BIN)/zoo run qwen3-14b --validate

install: $(INSTALLED)

# CANN 9.1's PyPTO builds a part of itself at its first import. pip supplies only its pybind11.
card-tools:
ifeq ($(CANN),9.1)
	@command -v cmake >/dev/null || echo "PyPTO needs the system's cmake: apt or yum install cmake" >&2
	@test -f "$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" \
		|| echo 'PyPTO needs Python.h: apt install python3-dev, or yum install python3-devel' >&2
endif

card:
	$(MAKE) --no-print-directory PLATFORM=npu DOCTOR_FLAGS=--card card-tools doctor

# Compiling only the modules that get imported saves over a minute.
unexport PYTHONDONTWRITEBYTECODE
# Huge pages, and a heap that is kept, save the tests many page faults.
test test-all: export THP_MEM_ALLOC_ENABLE := 1
test test-all: export MALLOC_MMAP_THRESHOLD_ := 33554432
test test-all: export MALLOC_TRIM_THRESHOLD_ := 268435456
test: PIP_FLAGS := --no-compile
test: MARKS := -m 'not slow'
test-all: $(VENV)/lm-eval
test test-all: $(INSTALLED)
	$(MAKE) --no-print-directory --jobs 2 --output-sync lint doctor
	$(PYTEST) $(MARKS)

# It also builds the calculator that the tests on sim need.
doctor: $(INSTALLED)
	$(BIN)/zoo doctor $(DOCTOR_FLAGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# torch goes first, so that no other package chooses its version.
$(INSTALLED): pyproject.toml $(PLUGINS:=/pyproject.toml)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_FLAGS) $(TORCH) hatchling editables
	$(BIN)/pip install --quiet $(PIP_FLAGS) --no-build-isolation --editable '.[$(EXTRA)]' $(addprefix --editable ,$(PLUGINS))
ifeq ($(PLATFORM),npu)
	$(BIN)/pip install --quiet --only-binary llguidance 'llguidance>=1.9' || echo 'Only grammars need llguidance, so going on without it.'
endif
ifdef PYPTO
	PYPTO_ALLOW_WHL_BUILD=1 $(BIN)/pip install --quiet --no-deps --force-reinstall '$(abspath $(PYPTO))'
endif
	touch $@

# One slow test needs it, and it brings some fifty packages.
$(VENV)/lm-eval: $(INSTALLED)
	$(BIN)/pip install --quiet 'lm-eval[api]' accelerate
	touch $@
