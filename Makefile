PYTHON ?= python3
VENV ?= .venv
PLATFORM ?= emu
BIN := $(VENV)/bin
PLUGINS := $(wildcard plugins/*)
INSTALLED := $(VENV)/installed
PYTEST := $(BIN)/pytest --platform $(PLATFORM) --numprocesses $(if $(filter npu,$(PLATFORM)),0,2) --dist worksteal

.PHONY: run install test test-all lint

run: $(INSTALLED)
	$(BIN)/zoo run qwen3-14b --validate

install: $(INSTALLED)

# Compiling only the modules that get imported saves over a minute.
unexport PYTHONDONTWRITEBYTECODE
test: PIP_FLAGS := --no-compile
test: lint
	$(PYTEST)

test-all: lint
	$(PYTEST) --all

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes first, so that no other package chooses its version.
$(INSTALLED): pyproject.toml $(PLUGINS:=/pyproject.toml)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_FLAGS) torch==2.13.0
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[dev]' $(addprefix --editable ,$(PLUGINS))
	touch $@
