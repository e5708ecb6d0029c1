// Element types, and the few scalar helpers that host and device code share.
//
// Throughout csrc, T is a tensor's element type, W is the working precision (float or double), and `p` holds
// the arguments of the call. A cell is one position of a feature map, and a bin is one position of a RoI's
// output.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>

// CUDA's headers for 16-bit floats take longer to parse than many kernels take to compile, so the conversions
// below name their instructions. Only GPUs before sm_80, which have none for bfloat16, need a header.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#include <cuda_bf16.h>
#endif

// Shared functions are always inlined. An out-of-line copy made while compiling for AVX-512 could
// otherwise be the one that the linker keeps for every instruction set.
#ifdef __CUDACC__
#define ROIOPS_INLINE __host__ __device__ __forceinline__
#else
#define ROIOPS_INLINE inline __attribute__((always_inline))
#endif

namespace roiops {

enum class DType : int { kFloat16, kBFloat16, kFloat32, kFloat64 };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The working precision: what geometry and sums use for elements of type T.
template <class T>
using Work = std::conditional_t<std::is_same_v<T, double>, double, float>;

// These three functions also take the CPU's vector types.
template <class T>
ROIOPS_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ROIOPS_INLINE T greater(T a, T b) {
  return b > a ? b : a;
}

// NaN becomes `low`, so the result is always safe to convert to an integer.
template <class T>
ROIOPS_INLINE T clamp(T value, T low, T high) {
  return lesser(high, greater(low, value));
}

template <class T>
ROIOPS_INLINE T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class To, class From>
ROIOPS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class W>
ROIOPS_INLINE bool is_finite(W value) {
  return value - value == 0;
}

ROIOPS_INLINE float widen(float value) { return value; }
ROIOPS_INLINE double widen(double value) { return value; }
ROIOPS_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

ROIOPS_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const uint32_t sign = (value.bits & 0x8000u) << 16, rest = value.bits & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24f);
  const uint32_t rebiased = (rest << 13) + ((rest >= 0x7c00u ? 224u : 112u) << 23);
  return bit_cast<float>(sign | (rest < 0x400u ? subnormal : rebiased));
#endif
}

ROIOPS_INLINE Half round_to_half(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
#else
  const uint32_t bits = bit_cast<uint32_t>(value), rest = bits & 0x7fffffffu;
  // The last bit of 0.5 is worth 2^-24, as is a subnormal half's, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5f) & 0x7ffu;
  const uint32_t normal = lesser((rest - (112u << 23) + 0xfffu + (rest >> 13 & 1)) >> 13, 0x7c00u);
  const uint32_t magnitude = rest > 0x7f800000u ? 0x7e00u : rest < (113u << 23) ? subnormal : normal;
  return {static_cast<uint16_t>((bits >> 16 & 0x8000u) | magnitude)};
#endif
}

ROIOPS_INLINE BFloat16 round_to_bfloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
#elif defined(__CUDA_ARCH__)
  // CUDA 11.8 has no __bfloat16_as_ushort before sm_80.
  return {__nv_bfloat16_raw(__float2bfloat16_rn(value)).x};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {static_cast<uint16_t>(value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
#endif
}

// Rounds to nearest, ties to even.
template <class T>
ROIOPS_INLINE T narrow(Work<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return round_to_half(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return round_to_bfloat16(value);
  } else {
    return value;
  }
}

// Calls `body` with a value of the element type that `dtype` names.
template <class Body>
void with_element_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
  }
}

// Calls `body` with a value of `dtype`'s working precision.
template <class Body>
auto with_work_type(DType dtype, Body body) {
  return dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

}  // namespace roiops
