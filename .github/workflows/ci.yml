name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      matrix:
        command: [.ci/run, make test-all]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the tests run the released plugins, from their commit
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/zoo/calculator
          key: zoo-${{ hashFiles('pyproject.toml', 'Makefile') }}
      - run: ${{ matrix.command }}
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
