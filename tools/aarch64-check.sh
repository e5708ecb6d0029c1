#!/usr/bin/env bash
# Runs the CPU kernels for aarch64 under qemu, and compares their results with this machine's.
# Arguments name the dtypes to run, such as float32; without any, all are run.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/needs.sh
cross=aarch64-linux-gnu-g++
needs $cross g++-aarch64-linux-gnu
needs qemu-aarch64 qemu-user
$cross --version | sed -n 1p
qemu-aarch64 --version | sed -n 1p

entry_points=$(grep -hzoP '\nvoid \K\w+(?=\([^()]*int threads\);)' csrc/common/*/*.h | tr '\0' ' ')
for op in $entry_points; do
  grep -qw "cpu::$op" tests/aarch64/every_op.cpp || { echo "every_op.cpp must call cpu::$op" >&2; exit 1; }
done

# build NAME COMPILER
build() {
  CXX=$2 cmake -G Ninja -S tests/aarch64 -B "build/aarch64/$1" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DPython_EXECUTABLE="$(command -v python)" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
  cmake --build "build/aarch64/$1"
}
build native "${CXX:-g++}"
build cross $cross

results=$(mktemp)
trap 'rm -f "$results"' EXIT
build/aarch64/native/every_op write "$results" "$@"
# A thread that spins while it waits is slow to emulate.
OMP_WAIT_POLICY=passive qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/cross/every_op compare "$results" "$@"
