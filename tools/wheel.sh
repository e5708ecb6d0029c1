#!/usr/bin/env bash
# Builds the wheel of a release into dist/, for the Python version $1, such as 3.12.
# micromamba installs the toolchain, and that Python, under build/wheel.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v micromamba >/dev/null || { echo "micromamba is missing: see docs/install.md" >&2; exit 1; }
version=$1
toolchain=$PWD/build/wheel/python-$version
work=$PWD/build/wheel/work-$version

# The sysroot is the oldest glibc that the wheel runs on. docs/install.md gives the reason for CUDA 12.8.
packages=("python=$version" gxx_linux-64=13 sysroot_linux-64=2.28 cuda-version=12.8 cuda-nvcc-impl
  cuda-cudart-static cmake ninja pybind11 'setuptools>=77' pip wheel auditwheel patchelf)
if [[ $(cat "$toolchain/installed" 2>/dev/null) != "${packages[*]}" ]]; then
  rm -rf "$toolchain"
  micromamba create --yes --quiet --prefix "$toolchain" --override-channels --channel conda-forge "${packages[@]}"
  echo "${packages[*]}" >"$toolchain/installed"
fi

# Flags of the caller's, such as -march=native, must not reach other people's machines.
unset CFLAGS CPPFLAGS CXXFLAGS CUDAFLAGS LDFLAGS NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS PYTHONPATH ROIOPS_BUILD_DIR
export PATH=$toolchain/bin:$PATH PYTHONNOUSERSITE=1
export CXX=$toolchain/bin/x86_64-conda-linux-gnu-g++ CUDACXX=$toolchain/bin/nvcc
export CUDAHOSTCXX=$CXX ROIOPS_CUDA=1 TORCH_CUDA_ARCH_LIST=all
export CMAKE_ARGS="-DROIOPS_PORTABLE=ON -DCMAKE_REQUIRE_FIND_PACKAGE_OpenMP=ON"

# Building from an sdist keeps the leftovers of earlier builds out of the wheel.
rm -rf "$work"
python setup.py --quiet sdist --dist-dir "$work"
mkdir "$work/source"
tar --extract --file "$work"/roiops-*.tar.gz --directory "$work/source" --strip-components 1
python -m pip wheel --no-deps --no-build-isolation --wheel-dir "$work" "$work/source"

# conda-forge's compiler records its own lib/ as a place to look for libraries.
python -m wheel unpack --dest "$work/unpacked" "$work"/roiops-*.whl
patchelf --remove-rpath "$work"/unpacked/*/roiops/_core.*.so
python -m wheel pack --dest-dir "$work" "$work"/unpacked/*
# The core finds the libgomp that torch has loaded. A copy in the wheel would start a second pool of threads.
auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --exclude libgomp.so.1 --wheel-dir dist "$work"/roiops-*.whl
