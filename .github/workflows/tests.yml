name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install the pinned releases
        if: matrix.python == '3.11'
        run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - name: Install the newest releases
        if: matrix.python != '3.11'
        run: python -m pip install --editable ".[dev]"
      - name: Lint
        if: runner.os == 'Linux' && matrix.python == '3.11'
        run: ruff check . && ruff format --check . && mypy
      - run: pytest --numprocesses auto --maxprocesses 4
