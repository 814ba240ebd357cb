name: tests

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
  test:
    name: ${{ matrix.os }}, ${{ matrix.versions.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
        versions:
          - {name: oldest, python: "3.11", packages: "torch==2.11.* llvmlite==0.45.*"}
          - {name: newest, python: "3.14", packages: "torch==2.14.* llvmlite"}
    defaults:
      run:
        shell: bash
    env:
      OMP_WAIT_POLICY: PASSIVE
      PACKAGES: ${{ matrix.versions.packages }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.versions.python }}
      - name: Install
        run: |
          read -ra packages <<< "$PACKAGES"
          python -m pip install --no-cache-dir "${packages[@]}" --editable ".[dev]"
      - run: opwright devices
      - run: python -m pytest -q -n auto
      - name: The OpenCL device, on the driver that the dev extra installs
        if: matrix.os == 'ubuntu-latest'
        run: python -m pytest -q -n auto --device ocl
