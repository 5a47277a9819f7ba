name: CI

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
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # tests/release runs the code of an earlier commit.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # The oldest that we support.
      - uses: mamba-org/setup-micromamba@v2 # For Open MPI 5 and MPICH.
      - name: Keep the compiled Horovod
        uses: actions/cache@v4
        with:
          path: ~/.cache/prefect-horovod
          key: environments-${{ hashFiles('pyproject.toml', 'scripts/setup.d/*') }}
          restore-keys: environments-
      - run: .ci/run
