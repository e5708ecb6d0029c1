// Launching, and the few device idioms that all kernels use.
#pragma once

#include <assert.h>
#include <cuda_runtime.h>

#include "common/devices.h"
#include "common/scalar.h"

// A kernel's shared memory is one struct, declared through this macro so that the emulator can supply it.
#ifndef ROIOPS_SHARED
#define ROIOPS_SHARED(Type, name) __shared__ Type name
#endif

namespace roiops::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// Elements that move together in loads and stores of up to 16 bytes.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

__device__ __forceinline__ int64_t flat_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// These throw. They are in errors.cu, so that no other file has to parse the standard library's strings.
void check(cudaError_t error);
[[noreturn]] void refuse(const char* reason);

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// Grids are one-dimensional, because only that dimension may exceed 65,535. An empty one launches nothing.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, Stream stream,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) refuse("the input needs more than 2^31 - 1 CUDA blocks");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace roiops::cuda
