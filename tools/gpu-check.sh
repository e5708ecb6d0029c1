#!/usr/bin/env bash
# Builds, tests, sanitizes and times the CUDA kernels with the interpreter and packages already present,
# and leaves the results in the folder given. It needs no network. The limits below add up to 8 minutes.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${1:?usage: gpu-check.sh FOLDER}
python=$(command -v "${PYTHON:-python3}")
export PYTHONUNBUFFERED=1
PATH="$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH:/usr/local/cuda/bin"

architecture=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())' 2>/dev/null) || {
  echo "gpu-check needs a GPU that $python's torch can use. Set PYTHON to choose another interpreter." >&2
  exit 1
}
mkdir -p "$out"
rm -f "$out"/{summary.txt,build.log,checks.log}
failed=0

# step NAME SECONDS LOG COMMAND...
step() {
  local name=$1 limit=$2 log=$3 start=$SECONDS result=passed
  shift 3
  timeout --kill-after=2 "$limit" "$@" 2>&1 | tee -a "$out/$log" | tail -n 40 || { result="FAILED ($?)"; failed=1; }
  echo "$name: $result in $((SECONDS - start)) s" | tee -a "$out/summary.txt"
}

step configure 25 build.log cmake --fresh -G Ninja -S . -B build/gpu-check -DCMAKE_BUILD_TYPE=Release \
  -DROIOPS_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$architecture" -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$PWD/roiops" \
  -DPython_EXECUTABLE="$python" -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)"
step build 90 build.log cmake --build build/gpu-check
[ "$failed" = 0 ] || exit 1

step tests 140 checks.log "$python" -m pytest -q --backends cuda \
  tests/ops tests/patch tests/detector/test_padded.py
# Without torch's caching allocator every tensor is an allocation of its own, which memcheck can bound.
for tool in memcheck racecheck; do
  step "$tool" 50 checks.log env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" \
    --error-exitcode 1 --kernel-name kns=roiops "$python" -m roiops
done
step benchmarks 110 checks.log "$python" -m benchmarks --device cuda --out "$out"

echo
cat "$out/summary.txt"
exit "$failed"
