// As much of CUDA as the kernels use, for a host compiler. It stands in for the toolkit's header of this
// name, so the real .cu files compile unchanged. scheduler.cpp runs the threads.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <functional>
#include <tuple>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) float4 {
  float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInsufficientDriver = 35,
  cudaErrorCallRequiresNewerDriver = 36,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorLaunchFailure = 719,
};

using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaMemsetAsync(void* data, int byte, size_t count, cudaStream_t stream);

// The device is tiny, so that small inputs take the paths that are meant for a full one.
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 2, cudaDevAttrL2CacheSize = 64 << 10 };
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute, cudaSuccess;
}

namespace emulator {

cudaError_t run_grid(const cudaLaunchConfig_t& config, const void* kernel,
                     const std::function<void()>& thread);
// The block's shared memory, poisoned when the block starts.
void* shared_memory(size_t bytes);
void block_barrier(int line);
// Waits for the whole warp, and returns the value that each lane gave.
const uint64_t* warp_exchange(unsigned mask, uint64_t value, int line);
// Ends the launch with an error. It does not return.
void fail(const char* message);

}  // namespace emulator

#define ROIOPS_SHARED(Type, name) Type& name = *static_cast<Type*>(emulator::shared_memory(sizeof(Type)))

// On a GPU this kills the context. Here it only fails the launch.
#undef assert
#define assert(condition) ((condition) ? void() : emulator::fail("device-side assert triggered: " #condition))

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters are limited to 4 KB");
  const std::tuple<Parameters...> copies(arguments...);
  return emulator::run_grid(*config, reinterpret_cast<const void*>(kernel),
                            [&] { std::apply(kernel, copies); });
}

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(line); }
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::warp_exchange(mask, 0, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const uint64_t* votes = emulator::warp_exchange(mask, vote, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= static_cast<unsigned>(votes[lane]) << lane;
  return bits;
}

inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line) != 0;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  memcpy(&value, emulator::warp_exchange(mask, bits, line) + (lane & 31), sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits, line);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x % 32 < step ? threadIdx.x : threadIdx.x - step, line);
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
T __ldcg(const T* address) {
  return *address;
}

// Blocks run one after another, so each sees all that the earlier ones wrote, and a missing fence goes
// unseen.
inline void __threadfence() {}

inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(static_cast<int>(bits)); }

// Threads only switch at barriers, so every read-modify-write is atomic here, and a missing one goes unseen.
template <class T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

template <class T>
T atomicOr(T* address, T bits) {
  const T old = *address;
  *address = old | bits;
  return old;
}

template <class T>
T atomicExch(T* address, T value) {
  T old;
  memcpy(&old, address, sizeof(T));
  memcpy(address, &value, sizeof(T));
  return old;
}

template <class T>
T atomicMin(T* address, T value) {
  const T old = *address;
  *address = value < old ? value : old;
  return old;
}

template <class T>
T atomicMax(T* address, T value) {
  const T old = *address;
  *address = value > old ? value : old;
  return old;
}
