// As much of CUDA as the kernels use, for a host compiler. It stands in for the toolkit's header of this
// name, so the real .cu files compile unchanged. scheduler.cpp runs the threads.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <tuple>
#include <type_traits>
#include <utility>

#define CUDART_VERSION 13000
#ifdef __SANITIZE_THREAD__
// GCC does not instrument a struct that a call takes from memory or returns into it, so no call may be left.
#define __global__ __attribute__((flatten))
#else
#define __global__
#endif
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

struct uint3 {
  unsigned x, y, z;
};

// The scheduler sets these under other names. Reads of a constant are not instrumented.
extern const uint3 threadIdx asm("emulator_thread_index"), blockIdx asm("emulator_block_index");
extern const uint3 blockDim asm("emulator_block_size"), gridDim asm("emulator_grid_size");

enum cudaError_t : int {
  cudaSuccess = 0,
  cudaErrorLaunchFailure = 719,
  cudaErrorStreamCaptureUnsupported = 900,
};

using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaMemsetAsync(void* data, int byte, size_t count, cudaStream_t stream);

enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrL2CacheSize };
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
struct cudaFuncAttributes {};
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)());
cudaError_t cudaGetLastError();
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = 12040, cudaSuccess; }

namespace emulator {

struct Site {
  const char* file;
  int line;
};

struct Launch {
  const void* kernel;
  void (*thread)(const void* arguments);
  const void* arguments;
  size_t argument_bytes;
};

cudaError_t run_grid(const cudaLaunchConfig_t& config, const Launch& launch);
// The block's shared memory, poisoned when the block starts.
void* shared_memory(size_t bytes);
void block_barrier(Site site);
void warp_barrier(Site site, unsigned mask = ~0u);
// Waits for the whole warp, and returns the value that each lane gave.
const uint64_t* warp_exchange(unsigned mask, uint64_t value, int line);
void fence(Site site);
// Lets other threads run.
void pause();
// An integer atomic may be a signal, or a poll if it changes nothing. A float one is only part of a sum.
enum class Effect { kSum, kSignal, kPoll };
void note_atomic(Site site, const void* address, size_t bytes, Effect effect, const void* code);
// Ends the launch with an error. It does not return.
void fail(const char* message);

enum class Update { kAdd, kOr, kExchange, kMin, kMax };

template <Update kUpdate, class T>
__attribute__((noinline, no_sanitize("thread"))) T atomic(Site site, T* address, T value) {
  if (std::is_integral_v<T>) pause();
  T old;
  memcpy(&old, address, sizeof(T));
  if constexpr (kUpdate == Update::kAdd) value = old + value;
  if constexpr (kUpdate == Update::kOr) value = old | value;
  if constexpr (kUpdate == Update::kMin) value = value < old ? value : old;
  if constexpr (kUpdate == Update::kMax) value = value > old ? value : old;
  memcpy(address, &value, sizeof(T));
  const Effect effect = !std::is_integral_v<T> ? Effect::kSum
                        : value == old         ? Effect::kPoll
                                               : Effect::kSignal;
  note_atomic(site, address, sizeof(T), effect, __builtin_return_address(0));
  return old;
}

}  // namespace emulator

#define __syncthreads() emulator::block_barrier({__FILE__, __LINE__})
#define __syncwarp(...) emulator::warp_barrier({__FILE__, __LINE__}, ##__VA_ARGS__)
#define __threadfence() emulator::fence({__FILE__, __LINE__})
#define ROIOPS_ATOMIC(update, ...) \
  emulator::atomic<emulator::Update::update>({__FILE__, __LINE__}, __VA_ARGS__)
#define atomicAdd(...) ROIOPS_ATOMIC(kAdd, __VA_ARGS__)
#define atomicOr(...) ROIOPS_ATOMIC(kOr, __VA_ARGS__)
#define atomicExch(...) ROIOPS_ATOMIC(kExchange, __VA_ARGS__)
#define atomicMin(...) ROIOPS_ATOMIC(kMin, __VA_ARGS__)
#define atomicMax(...) ROIOPS_ATOMIC(kMax, __VA_ARGS__)

#define ROIOPS_SHARED(Type, name) Type& name = *static_cast<Type*>(emulator::shared_memory(sizeof(Type)))

// On a GPU this kills the context. Here it only fails the launch.
#undef assert
#define assert(condition) ((condition) ? void() : emulator::fail("device-side assert triggered: " #condition))

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters are limited to 4 KB");
  const std::pair call(kernel, std::tuple<Parameters...>(arguments...));
  const auto thread = [](const void* erased) {
    const auto& own = *static_cast<decltype(call)*>(erased);
    std::apply(own.first, own.second);
  };
  return emulator::run_grid(*config, {reinterpret_cast<const void*>(kernel), thread, &call, sizeof call});
}

// Votes and shuffles move only registers, so they are not instrumented.
__attribute__((noinline, no_sanitize("thread"))) inline unsigned __ballot_sync(unsigned mask, bool vote,
                                                                               int line = __builtin_LINE()) {
  const uint64_t* votes = emulator::warp_exchange(mask, vote, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= static_cast<unsigned>(votes[lane]) << lane;
  return bits;
}

inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line) != 0;
}

template <class T>
__attribute__((noinline, no_sanitize("thread"))) T __shfl_sync(unsigned mask, T value, int lane,
                                                               int line = __builtin_LINE()) {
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

inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(static_cast<int>(bits)); }
