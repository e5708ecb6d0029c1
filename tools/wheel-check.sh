#!/usr/bin/env bash
# Runs the op, tooling and patch tests against one wheel, under the oldest and the newest supported torch.
#   WHEEL     a wheel to test; without it PYTHON builds one
#   PYTHONS   interpreters that have torch and the test tools; without it they are made under build/
#   RELEASES  the TORCH/TORCHVISION versions to make them with
#   TESTS     other test files or folders to run
# Arguments go to pytest. The given environments are left as they are.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python=${PYTHON:-python3}
read -ra tests <<<"${TESTS:-tests/ops tests/tooling tests/patch tests/package/test_binary.py}"
tag=$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
unset PYTHONPATH

wheel=${WHEEL:-}
if [[ -z $wheel ]]; then
  rm -rf build/lib.*-"$tag" # setuptools would pack modules that have since been deleted
  "$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" .
  wheel=$(echo "$work"/roiops-*.whl)
fi
"$python" -m pip install --quiet --no-deps --target "$work/site" "$wheel"
ls "$work"/site/roiops/{py.typed,_core.pyi} >/dev/null

read -ra pythons <<<"${PYTHONS:-}"
if ((${#pythons[@]} == 0)); then
  for release in ${RELEASES:-2.11.0/0.26.0 2.14.1/0.29.1}; do
    folder=build/torch-${release%/*}-$tag
    [[ -x $folder/bin/pip ]] || "$python" -m venv "$folder"
    pythons+=("$folder/bin/python")
    "${pythons[-1]}" -m pip install --quiet --no-compile "torch==${release%/*}" "torchvision==${release#*/}" \
      numpy pytest hypothesis shapely pybind11 onnx onnxscript onnxruntime
  done
fi

# Beside the installed package, the tests cannot import the checkout's.
cp -r tests benchmarks pyproject.toml "$work/site"
status=0
for each in "${pythons[@]}"; do
  each=$(realpath --no-symlinks "$(command -v "$each")")
  (
    cd "$work/site"
    "$each" -c 'import os, platform, torch, roiops._core as core
print("Python", platform.python_version(), "torch", torch.__version__, core.__file__)
assert os.path.samefile(os.path.dirname(core.__file__), "roiops"), "not the core of the wheel"' &&
      # The emulated and wide back ends are built from the sources, and the GPU check is not installed.
      "$each" -m pytest -q "${tests[@]}" -k 'not emulated and not cpu-wide' \
        --ignore tests/tooling/test_gpu_check.py "$@"
  ) || status=1
done
exit $status
