#!/usr/bin/env bash
# Installs from an sdist with build isolation, for the CPU alone, and runs the result outside the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python setup.py --quiet sdist --dist-dir "$work"
# Speed does not matter here. Every instruction set has the same sources, so naming an unknown processor, which
# gets only the baseline, shortens the build, as does no optimisation.
echo 'set(CMAKE_SYSTEM_PROCESSOR any)' >"$work/baseline.cmake"
ROIOPS_CUDA=0 CMAKE_ARGS="-DCMAKE_PROJECT_INCLUDE=$work/baseline.cmake -DCMAKE_CXX_FLAGS_RELEASE=-O0" \
  python -m pip install --quiet --no-deps --target "$work/site" "$work"/roiops-*.tar.gz
cd "$work/site"
python -m roiops | tee "$work/report"
grep -q 'CUDA: not built' "$work/report"
test -f roiops/py.typed -a -f roiops/_core.pyi -a -x bin/rcnn -a ! -e tests
python -m detector --help >/dev/null
