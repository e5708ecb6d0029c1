name: Wheels

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v3
      - run: make wheel
      - name: Check that the tag names the wheel's version
        run: ls dist/roiops-"${GITHUB_REF_NAME#v}"-*.whl
      # A runner's disk holds one torch, and the CI workflow runs the other tests.
      - name: Use the wheel in a new environment
        run: |
          python -m venv build/torch
          build/torch/bin/pip install --no-cache-dir torch torchvision numpy pytest hypothesis pybind11
          PYTHONS=build/torch/bin/python STEPS="self_check detector tests" TESTS=tests/package/test_binary.py \
            bash tools/wheel-check.sh dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl

  release:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Attach the wheels to the tag's release
        run: |
          gh release view "$GITHUB_REF_NAME" >/dev/null ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md."
          gh release upload "$GITHUB_REF_NAME" dist/*.whl --clobber
