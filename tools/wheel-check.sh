#!/usr/bin/env bash
# Installs the wheel $1 into new environments outside the checkout, one for each torch, and uses it there.
#   PYTHONS   interpreters that lend their torch and test tools; without it they are made under build/
#   RELEASES  the TORCH/TORCHVISION versions to make them with; by default the oldest and the newest
#   STEPS     some of self_check, detector, speed and tests, which are the default, or command_line
#   TESTS     other test files or folders to run
# The other arguments go to pytest. The lending environments are left as they are.
set -euo pipefail
wheel=$(realpath --canonicalize-existing "$1")
shift
pytest_options=("$@")
cd "$(dirname "$0")/.."
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

read -ra pythons <<<"${PYTHONS:-}"
if ((${#pythons[@]} == 0)); then
  python=${PYTHON:-python3}
  tag=$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
  for release in ${RELEASES:-2.11.0/0.26.0 2.14.1/0.29.1}; do
    folder=build/torch-${release%/*}-$tag
    [[ -x $folder/bin/pip ]] || "$python" -m venv "$folder"
    pythons+=("$folder/bin/python")
    "${pythons[-1]}" -m pip install --quiet --no-compile "torch==${release%/*}" "torchvision==${release#*/}" \
      numpy pytest hypothesis shapely pybind11 onnx onnxscript onnxruntime
  done
fi

# Runs a command with nothing on PATH but the new environment, so with no compiler, CMake or nvcc.
as_user() { PATH=$environment/bin "$@"; }

install() {
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))' TIMEFORMAT='Installed in %1R s'
  "$lender" -m venv --without-pip "$environment"
  "$lender" -c "$packages" >"$(as_user python -c "$packages")/lender.pth"
  time as_user python -m pip install --quiet --no-deps --ignore-installed "$wheel"
  test -f "$environment"/lib/*/site-packages/roiops/py.typed
  test -f "$environment"/lib/*/site-packages/roiops/_core.pyi
  test ! -e "$environment"/lib/*/site-packages/tests
}

self_check() { as_user python -m roiops; }

# The detector's libraries come with its extra, unless the lender has them.
command_line() {
  as_user python -m pip install --quiet --no-compile "${wheel}[detector]"
  as_user rcnn --help >/dev/null
}

detector() {
  command_line
  as_user python -c 'import pathlib, detector.demo.scenes as s; s.write_scenes(pathlib.Path("scenes"), {"train": 8})'
  as_user rcnn train scenes --out run --from-scratch --trunk resnet10t --steps 10
  as_user rcnn detect run scenes/JPEGImages --out found
  test -s found/detections.json
}

speed() { as_user python "$checkout/tools/wheel_speed.py"; }

tests() {
  local chosen
  read -ra chosen <<<"${TESTS:-tests/ops tests/tooling tests/patch tests/package/test_binary.py}"
  cp -r "$checkout"/{tests,benchmarks,pyproject.toml} .
  # torch.compile needs the whole PATH. The GPU check needs the checkout, and so do the emulator's tests, which skip.
  "$environment/bin/python" -m pytest -q "${chosen[@]}" --ignore tests/tooling/test_gpu_check.py "${pytest_options[@]}"
}

for each in "${pythons[@]}"; do (
  lender=$(realpath --no-symlinks "$(command -v "$each")")
  cd "$(mktemp -d -p "$work")"
  environment=$PWD/environment
  for step in install ${STEPS:-self_check detector speed tests}; do
    echo "== $step, with the torch of $each"
    "$step"
  done
) done
