#!/usr/bin/env bash
# Runs the op, tooling and patch tests against one wheel, under the oldest and the newest supported torch.
#   WHEEL    a wheel to test; without it one is built
#   PYTHONS  interpreters that have torch and the test tools; without it two environments are made
# Arguments go to pytest. The given environments are left as they are.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python=${PYTHON:-python3}

wheel=${WHEEL:-}
if [[ -z $wheel ]]; then
  "$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" .
  wheel=$(echo "$work"/roiops-*.whl)
fi
"$python" -m pip install --quiet --no-deps --target "$work/site" "$wheel"
ls "$work"/site/roiops/{py.typed,_core.pyi} >/dev/null

read -ra pythons <<<"${PYTHONS:-}"
if ((${#pythons[@]} == 0)); then
  for pins in "2.11.0 0.26.0" "2.14.1 0.29.1"; do
    read -r torch vision <<<"$pins"
    "$python" -m venv "$work/$torch"
    pythons+=("$work/$torch/bin/python")
    "${pythons[-1]}" -m pip install --quiet "torch==$torch" "torchvision==$vision" \
      numpy pytest hypothesis pybind11 onnx onnxscript onnxruntime
  done
fi

# Beside the installed package, the tests cannot import the checkout's.
cp -r tests pyproject.toml "$work/site"
status=0
for each in "${pythons[@]}"; do
  each=$(realpath --no-symlinks "$(command -v "$each")")
  (
    cd "$work/site"
    "$each" -c 'import os, torch, roiops._core as core
print("torch", torch.__version__, core.__file__)
assert os.path.samefile(os.path.dirname(core.__file__), "roiops"), "not the core of the wheel"' &&
      # The emulated and wide back ends are built from the sources, so they say nothing of a wheel.
      "$each" -m pytest -q tests/ops tests/tooling tests/patch -k 'not emulated and not cpu-wide' "$@"
  ) || status=1
done
exit $status
