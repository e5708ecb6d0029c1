name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      # Only nvcc is taken from this environment. The runner's g++ is its host compiler.
      - name: Install nvcc
        run: |
          micromamba create --yes --prefix "$RUNNER_TEMP/cuda" --override-channels --channel conda-forge \
            cuda-version=13.0 cuda-nvcc-impl cuda-cudart-static
          echo "CUDACXX=$RUNNER_TEMP/cuda/bin/nvcc" >>"$GITHUB_ENV"
      - run: .ci/run
