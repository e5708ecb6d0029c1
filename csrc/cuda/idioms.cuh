// Small device functions that keep inner loops short. Each is plain C++ in the emulator.
#pragma once

#include "cuda/launch.cuh"

namespace roiops::cuda {

// A GPU has no integer division. This divides numbers below 2^31 with a multiplication and a shift.
struct Divisor {
  uint32_t value, factor, shift;

  static Divisor of(int64_t value) {
    uint32_t shift = 31;
    while (int64_t{1} << (shift - 31) < value) ++shift;
    return {static_cast<uint32_t>(value), static_cast<uint32_t>(ceil_div<uint64_t>(1ull << shift, value)),
            shift};
  }

  __device__ __forceinline__ uint32_t quotient(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * factor >> shift);
  }

  // Divides `number` in place, and returns the remainder.
  __device__ __forceinline__ uint32_t divmod(uint32_t& number) const {
    const uint32_t whole = number;
    number = quotient(whole);
    return whole - number * value;
  }
};

// Gives the address of a cell from its number in row order, with one multiply-add. Given the same in C++, the
// compiler spreads it over several 64-bit instructions, and keeps the parts in registers.
template <class T>
__device__ __forceinline__ T* cell_at(T* plane, uint32_t cell, uint32_t cell_bytes) {
#ifdef __CUDA_ARCH__
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(plane) : "r"(cell), "r"(cell_bytes), "l"(plane));
  const bool global = __isGlobal(plane);  // nvcc 11.8 drops an assumption that holds a call
  __builtin_assume(global);
  return plane;
#else
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(plane) + uint64_t{cell} * cell_bytes);
#endif
}

// Reads input that no kernel is writing. These loads stay where they are written: the compiler would move
// each down to its first use, where it waits alone.
template <class T>
__device__ __forceinline__ T load(const T* from) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2) {
    uint16_t bits;
    asm volatile("ld.global.nc.b16 %0, [%1];" : "=h"(bits) : "l"(from));
    return bit_cast<T>(bits);
  } else if constexpr (sizeof(T) == 4 && std::is_integral_v<T>) {
    T number;
    asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(number) : "l"(from));
    return number;
  } else if constexpr (sizeof(T) == 4) {
    float bits;
    asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(bits) : "l"(from));
    return bit_cast<T>(bits);
  } else if constexpr (sizeof(T) == 16) {
    float4 bits;
    asm volatile("ld.global.nc.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(bits.x), "=f"(bits.y), "=f"(bits.z), "=f"(bits.w)
                 : "l"(from));
    return bit_cast<T>(bits);
  }
#endif
  return *from;
}

// Does the same for an unsigned integer of up to 32 bits.
template <class Entry>
__device__ __forceinline__ uint32_t load_number(const Entry* from) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Entry) == 2) {  // widening it afterwards would wait for the load
    uint32_t number;
    asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(number) : "l"(from));
    return number;
  }
#endif
  return load(from);
}

// Keeps a value in a register. The compiler would otherwise work it out again inside the loops that use it.
template <class T>
__device__ __forceinline__ T in_register(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

// Reads threadIdx.x again, so that the compiler cannot hoist what depends on it out of a loop, where it would
// hold a register throughout.
__device__ __forceinline__ uint32_t reread_thread_index() {
  uint32_t thread = threadIdx.x;
#ifdef __CUDA_ARCH__
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
#endif
  return thread;
}

template <class T>
__device__ __forceinline__ void swap_if(bool condition, T& a, T& b) {
  const T old_a = a, old_b = b;
  a = condition ? T(old_b) : T(old_a);
  b = condition ? T(old_a) : T(old_b);
}

// The warp scan, which gives the sum over this lane and those below it. The whole warp must call it.
template <class T>
__device__ __forceinline__ T warp_inclusive_sum(T value, uint32_t lane = threadIdx.x % kWarp) {
#pragma unroll
  for (uint32_t step = 1; step < kWarp; step *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, value, step);
    if (lane >= step) value += lower;
  }
  return value;
}

// Calls body(first, n) on runs of at most four of `count` things, with n a constant, so that a run's loads
// all go out before the first is needed.
template <class Body>
__device__ __forceinline__ void in_runs(int count, Body body) {
  int first = 0;
#pragma unroll 1
  for (; first + 4 <= count; first += 4) body(first, std::integral_constant<int, 4>{});
  if (count & 2) {
    count & 1 ? body(first, std::integral_constant<int, 3>{}) : body(first, std::integral_constant<int, 2>{});
  } else if (count & 1) {
    body(first, std::integral_constant<int, 1>{});
  }
}

}  // namespace roiops::cuda
