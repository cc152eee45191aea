name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  fast:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python -m pip install uv
          uv venv --no-project --python 3.12 .venv
          uv pip install --python .venv --compile-bytecode --constraints requirements.txt --editable '.[dev]'
      # As `make test`, which Windows lacks. CI is unset because it turns a skip into a failure, and these machines
      # have neither the optional runtimes nor, off Linux, the sandbox.
      - name: Run the fast tests
        run: env -u CI uv run --no-project pytest --tier fast --numprocesses 2 --dist loadfile
