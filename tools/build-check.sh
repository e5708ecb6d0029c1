#!/usr/bin/env bash
# Builds roiops in ways that `make setup` does not, and tests each result. docs/architecture.md describes them.
#   BUILDS  some of sdist, architectures, clang, oldest and aarch64; by default all
# Arguments go to pytest, or for aarch64 name the dtypes to run.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# needs COMMAND PACKAGE
needs() {
  command -v "$1" >/dev/null || { echo "$1 is missing: install Debian's $2" >&2; exit 1; }
  "$1" --version | sed -n 1p
}

# Builds a wheel from an sdist as pip does for a user, with build isolation, and hands it to wheel-check.sh.
build_and_check() {
  local folder
  folder=$(mktemp -d -p "$work")
  python setup.py --quiet sdist --dist-dir "$folder"
  "${PYTHON:-python}" -m pip wheel --quiet --no-cache-dir --no-deps --wheel-dir "$folder" "$folder"/roiops-*.tar.gz
  STEPS=${STEPS:-tests} bash tools/wheel-check.sh "$folder"/roiops-*.whl "$@"
}

check_sdist() {
  # Speed does not matter here. Every instruction set has the same sources, so naming an unknown processor, which
  # gets only the baseline, shortens the build, as does no optimisation.
  echo 'set(CMAKE_SYSTEM_PROCESSOR any)' >"$work/baseline.cmake"
  ROIOPS_CUDA=0 CMAKE_ARGS="-DCMAKE_PROJECT_INCLUDE=$work/baseline.cmake -DCMAKE_CXX_FLAGS_RELEASE=-O0" \
    PYTHON=python PYTHONS=python STEPS="self_check command_line" build_and_check | tee "$work/report"
  grep -q 'CUDA: not built' "$work/report"
}

check_architectures() {
  ROIOPS_CUDA=1 TORCH_CUDA_ARCH_LIST=all PYTHON=python PYTHONS=python TESTS=tests/package/test_binary.py \
    build_and_check "$@"
}

check_clang() {
  export CXX=${CLANG:-clang++} ROIOPS_CUDA=0 PYTHON=python PYTHONS=python
  needs "$CXX" clang
  "$CXX" -fopenmp -fsyntax-only -include omp.h -x c++ /dev/null 2>/dev/null ||
    { echo "Clang's OpenMP is missing: install Debian's libomp-dev" >&2; exit 1; }
  CMAKE_ARGS=-DCMAKE_REQUIRE_FIND_PACKAGE_OpenMP=ON TESTS=${TESTS:-tests/ops tests/package/test_binary.py} \
    build_and_check "$@"
  # Clang often comes without OpenMP. That changes only how the work is shared.
  CMAKE_ARGS=-DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON TESTS=tests/ops/test_threads.py build_and_check "$@"
}

# Installing the packages would replace the machine's nvcc and bring in a driver, so they are laid out as
# NVIDIA's own toolkit is, in the folder $1.
unpack_cuda() (
  mkdir -p "$1"/{bin,lib64,nvvm,debian}
  cd "$1/debian"
  apt-get download 'nvidia-cuda-toolkit=11.8.*' 'nvidia-cuda-dev=11.8.*' ||
    { echo "nvidia-cuda-toolkit 11.8 is missing: add Debian 12's non-free to apt's sources" >&2; exit 1; }
  dpkg-deb --extract nvidia-cuda-toolkit_*.deb .
  dpkg-deb --fsys-tarfile nvidia-cuda-dev_*.deb |
    tar -x --wildcards './usr/include/*' '*/libcudart_static.a' '*/libcudadevrt.a'
  mv usr/include ..
  mv usr/lib/*/libcuda{rt_static,devrt}.a ../lib64
  mv usr/lib/nvidia-cuda-toolkit/libdevice ../nvvm
  mv usr/bin/{cudafe++,cuobjdump,fatbinary,nvdisasm,nvlink,ptxas} usr/lib/nvidia-cuda-toolkit/bin/{cicc,crt} ../bin
  cat >../bin/nvcc.profile <<'PROFILE'
TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64"
PROFILE
  mv usr/lib/nvidia-cuda-toolkit/bin/nvcc ../bin
  cd ..
  rm -r debian
)

check_oldest() {
  export PYTHON=${PYTHONS:-python3.10} CXX=g++-11 CUDAHOSTCXX=g++-11 # the newest GCC that nvcc 11.8 accepts
  needs "$CXX" g++-11
  "$PYTHON" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 10))' 2>/dev/null ||
    { echo "Python 3.10 is missing: put python3.10 on PATH, from pyenv or conda-forge" >&2; exit 1; }
  cuda=$(realpath -m "${OLDEST_CUDA:-build/cuda-11.8}")
  [[ -x $cuda/bin/nvcc ]] || unpack_cuda "$cuda"
  export CUDACXX=$cuda/bin/nvcc PATH=$cuda/bin:$PATH
  "$CUDACXX" --version | grep 'release 11\.8' || { echo "$CUDACXX is not nvcc 11.8" >&2; exit 1; }
  ROIOPS_CUDA=1 TORCH_CUDA_ARCH_LIST=7.0 RELEASES=2.11.0/0.26.0 build_and_check "$@"
}

# build_every_op NAME COMPILER
build_every_op() {
  CXX=$2 cmake -G Ninja -S tests/aarch64 -B "build/aarch64/$1" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DPython_EXECUTABLE="$(command -v python)" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
  cmake --build "build/aarch64/$1"
}

check_aarch64() {
  needs aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
  needs qemu-aarch64 qemu-user
  entry_points=$(grep -hzoP '\nvoid \K\w+(?=\([^()]*int threads\);)' csrc/common/*/*.h | tr '\0' ' ')
  for op in $entry_points; do
    grep -qw "cpu::$op" tests/aarch64/every_op.cpp || { echo "every_op.cpp must call cpu::$op" >&2; exit 1; }
  done
  build_every_op native "${CXX:-g++}"
  build_every_op cross aarch64-linux-gnu-g++
  build/aarch64/native/every_op write "$work/results" "$@"
  # A thread that spins while it waits is slow to emulate.
  OMP_WAIT_POLICY=passive qemu-aarch64 -L /usr/aarch64-linux-gnu \
    build/aarch64/cross/every_op compare "$work/results" "$@"
}

all="sdist architectures clang oldest aarch64"
for build in ${BUILDS:-$all}; do
  [[ " $all " == *" $build "* ]] || { echo "BUILDS may hold $all, got $build" >&2; exit 1; }
  ("check_$build" "$@")
done
