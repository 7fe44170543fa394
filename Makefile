PYTHON ?= python3
VENV ?= .venv
PLATFORM ?= emu
BIN := $(VENV)/bin
PLUGINS := $(wildcard plugins/* examples/*)
INSTALLED := $(VENV)/installed
PYTEST := $(BIN)/pytest --platform $(PLATFORM) --numprocesses $(if $(filter npu,$(PLATFORM)),0,2) --dist worksteal

.PHONY: run install test test-all doctor lint

run: $(INSTALLED)
	$(BIN)/zoo run qwen3-14b --validate

install: $(INSTALLED)

# Compiling only the modules that get imported saves over a minute.
unexport PYTHONDONTWRITEBYTECODE
# Huge pages, and a heap that is kept, save the tests many page faults.
test test-all: export THP_MEM_ALLOC_ENABLE := 1
test test-all: export MALLOC_MMAP_THRESHOLD_ := 33554432
test test-all: export MALLOC_TRIM_THRESHOLD_ := 268435456
test: PIP_FLAGS := --no-compile
test: MARKS := -m 'not slow'
test test-all: $(INSTALLED)
	$(MAKE) --no-print-directory --jobs 2 --output-sync lint doctor
	$(PYTEST) $(MARKS)

# It also builds the calculator that the tests on sim need.
doctor: $(INSTALLED)
	$(BIN)/zoo doctor

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# torch goes first, so that no other package chooses its version.
$(INSTALLED): pyproject.toml $(PLUGINS:=/pyproject.toml)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_FLAGS) torch==2.13.0 hatchling editables
	$(BIN)/pip install --quiet $(PIP_FLAGS) --no-build-isolation --editable '.[dev]' $(addprefix --editable ,$(PLUGINS))
	touch $@
