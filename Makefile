PYTHON ?= python3
VENV ?= .venv
PLATFORM ?= emu
BIN := $(VENV)/bin
PLUGINS := $(wildcard plugins/*)
INSTALLED := $(VENV)/installed

.PHONY: run install test lint

run: $(INSTALLED)
	$(BIN)/zoo run qwen3-14b --validate

install: $(INSTALLED)

test: lint
	$(BIN)/pytest --platform $(PLATFORM) --numprocesses $(if $(filter npu,$(PLATFORM)),0,2) --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes first, so that no other package chooses its version.
$(INSTALLED): pyproject.toml $(PLUGINS:=/pyproject.toml)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]' $(addprefix --editable ,$(PLUGINS))
	touch $@
