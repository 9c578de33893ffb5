name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: setup.cfg
      - run: python -m pip install -e ".[test]"
      # Without this, a runner that lacked the provider would skip its tests and pass.
      - if: runner.os == 'macOS'
        run: mil2onnx run models/classifier.mlpackage --ep coreml --random-inputs
      - run: mil2onnx selftest
      - run: pytest -n auto -rs

  webgpu:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: mamba-org/setup-micromamba@v2
      - run: python -m pip install -e ".[test,webgpu]"
      - run: .ci/software-gpu "$RUNNER_TEMP/mesa" >> "$GITHUB_ENV"
      - run: mil2onnx run models/joint.mlmodelc --ep webgpu --random-inputs
      - run: pytest -n auto -rs -m webgpu

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  installs:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install build
      # A wheel, an sdist, a git URL, and the lowest version of each dependency.
      - run: python -m scripts.check_installs
