// Vectors of the width that this copy is compiled for, on the vector extensions of GCC and Clang.
//
// Everything in a simd/ folder lives in the namespace ROIOPS_ISA and uses no function of the standard
// library's templates: the linker would merge those with the copies made for other instruction sets.
#pragma once

#include <utility>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "common/scalar.h"

namespace roiops::cpu::ROIOPS_ISA {

template <class E, int kCount>
struct VectorOf {
  typedef E type __attribute__((vector_size(kCount * sizeof(E))));
};

template <class W>
constexpr int kLanes = ROIOPS_VECTOR_BYTES / sizeof(W);

// As many elements of type E as there are lanes of W.
template <class E, class W>
using Lanes = typename VectorOf<E, kLanes<W>>::type;

template <class W>
using Vector = Lanes<W, W>;

// Integers as wide as W: what a comparison gives and a selection takes.
template <class W>
using Integer = std::conditional_t<sizeof(W) == 8, int64_t, int32_t>;

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Makes the compiler keep a pointer in a register, where it would work out each address near it from scratch.
template <class E>
ROIOPS_INLINE E* opaque(E* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Calls body(Constant<count>), so that a short loop can be unrolled. The count is clamped to 1 to 4.
template <class Body>
ROIOPS_INLINE void with_up_to_four(int count, Body body) {
  if (count <= 2) return count == 2 ? body(Constant<2>{}) : body(Constant<1>{});
  return count == 3 ? body(Constant<3>{}) : body(Constant<4>{});
}

template <class V, class E>
ROIOPS_INLINE V splat(E value) {
  return value - V{};  // subtracting zero keeps the sign of -0
}

template <class V>
ROIOPS_INLINE V load_bits(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

// a * b + c, rounded once where the processor can. Only sums may use it, since devices must agree on
// geometry.
template <class V>
ROIOPS_INLINE V multiply_add(V a, V b, V c) {
#ifdef __FMA__
  if constexpr (std::is_same_v<V, float>) {
    return __builtin_fmaf(a, b, c);
  } else if constexpr (std::is_same_v<V, double>) {
    return __builtin_fma(a, b, c);
  } else if constexpr (sizeof a[0] == 4) {
#ifdef __AVX512F__
    return _mm512_fmadd_ps(a, b, c);
  } else {
    return _mm512_fmadd_pd(a, b, c);
#else
    return _mm256_fmadd_ps(a, b, c);
  } else {
    return _mm256_fmadd_pd(a, b, c);
#endif
  }
#else
  return a * b + c;
#endif
}

// sum + weight * value, for a vector or a number.
template <class W, class V>
ROIOPS_INLINE V add_weighted(V sum, W weight, V value) {
  return multiply_add(splat<V>(weight), value, sum);
}

// Converts between vectors of unsigned integers. GCC takes several instructions to widen where one will do.
template <class To, class From>
ROIOPS_INLINE To convert(From from) {
#ifdef __AVX2__
  if constexpr (sizeof from == 16 && sizeof from[0] == 2 && sizeof(To) == 32)
    return (To)_mm256_cvtepu16_epi32((__m128i)from);
#endif
#ifdef __AVX512F__
  if constexpr (sizeof from == 32 && sizeof from[0] == 2 && sizeof(To) == 64)
    return (To)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)from);
  if constexpr (sizeof from == 64 && sizeof from[0] == 4 && sizeof(To) == 32)
    return (To)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)from);
#endif
  return __builtin_convertvector(from, To);
}

// Loads one vector of elements, and widens them to the working precision.
template <class T>
ROIOPS_INLINE Vector<Work<T>> load(const T* from) {
  using V = Vector<Work<T>>;
  if constexpr (std::is_same_v<T, BFloat16>) {
    return (V)(convert<Lanes<uint32_t, float>>(load_bits<Lanes<uint16_t, float>>(from)) << 16);
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, load_bits<__m256i>(from));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(load_bits<__m128i>(from));
#else
    float lanes[kLanes<float>];
    for (int i = 0; i < kLanes<float>; ++i) lanes[i] = widen(from[i]);
    return load_bits<V>(lanes);
#endif
  } else {
    return load_bits<V>(from);
  }
}

template <class T>
ROIOPS_INLINE void store(T* to, Vector<Work<T>> value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    using Bits = Lanes<uint32_t, float>;
    const Bits bits = (Bits)value;
    const Bits rounded = value != value ? splat<Bits>(0x7fc0u) : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    const auto packed = __builtin_convertvector(rounded, Lanes<uint16_t, float>);
    memcpy(to, &packed, sizeof packed);
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
    const __m256i packed = _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
    const __m128i packed = _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
    Half packed[kLanes<float>];
    for (int i = 0; i < kLanes<float>; ++i) packed[i] = narrow<Half>(value[i]);
#endif
    memcpy(to, &packed, sizeof packed);
  } else {
    memcpy(to, &value, sizeof value);
  }
}

// Writes an aligned vector past the caches, where the processor can. `finish_streams` must follow.
template <class V>
ROIOPS_INLINE void stream(V* to, V value) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), (__m512i)value);
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)value);
#else
  *to = value;
#endif
}

#ifdef __AVX2__
constexpr bool kCanStream = true;
ROIOPS_INLINE void finish_streams() { _mm_sfence(); }
#else
constexpr bool kCanStream = false;
ROIOPS_INLINE void finish_streams() {}
#endif

// Loads part of a vector. `count` is below its number of elements, and those past it read as 0.
template <class V, class E>
ROIOPS_INLINE V load_first(const E* from, int count) {
#ifdef __AVX512BW__
  const __m512i bytes = _mm512_maskz_loadu_epi8((uint64_t{1} << count * sizeof(E)) - 1, from);
  return load_bits<V>(&bytes);
#else
  E padded[sizeof(V) / sizeof(E)] = {};
  for (int i = 0; i < int{sizeof(V) / sizeof(E)}; ++i) {
    if (i < count) padded[i] = from[i];
  }
  return load_bits<V>(padded);
#endif
}

template <class V, class E>
ROIOPS_INLINE void store_first(E* to, const V& value, int count) {
#ifdef __AVX512BW__
  __m512i bytes{};
  memcpy(&bytes, &value, sizeof value);
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << count * sizeof(E)) - 1, bytes);
#else
  for (int i = 0; i < int{sizeof(V) / sizeof(E)}; ++i) {
    if (i < count) memcpy(to + i, reinterpret_cast<const char*>(&value) + i * sizeof(E), sizeof(E));
  }
#endif
}

// These are `load` and `store`, but touch at most `count` elements. Missing lanes read as 0.
template <class T>
ROIOPS_INLINE Vector<Work<T>> load_up_to(const T* from, int64_t count) {
  if (count >= kLanes<Work<T>>) return load(from);
  struct Padded {
    T lanes[kLanes<Work<T>>];
  };
  return load(load_first<Padded>(from, greater<int64_t>(count, 0)).lanes);
}

template <class T>
ROIOPS_INLINE void store_up_to(T* to, Vector<Work<T>> value, int64_t count) {
  if (count >= kLanes<Work<T>>) return store(to, value);
  T padded[kLanes<Work<T>>];
  store(padded, value);
  store_first(to, padded, greater<int64_t>(count, 0));
}

// Picks lanes by their numbers, which go on from a into b.
template <class W, int... kSource>
ROIOPS_INLINE Vector<W> shuffle(Vector<W> a, Vector<W> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, Lanes<Integer<W>, W>{kSource...});
#endif
}

template <class W, int kFirst, int... kLane>
ROIOPS_INLINE Vector<W> every_other(Vector<W> a, Vector<W> b, std::integer_sequence<int, kLane...>) {
  return shuffle<W, (2 * kLane + kFirst)...>(a, b);
}

// The even or the odd lanes of a, and then those of b.
template <class W, int kFirst>
ROIOPS_INLINE Vector<W> every_other(Vector<W> a, Vector<W> b) {
  return every_other<W, kFirst>(a, b, std::make_integer_sequence<int, kLanes<W>>{});
}

// Cuts a and b into groups of kGroup lanes, and interleaves the lower (or upper) halves of each group in
// runs of kRun lanes.
template <class W, int kGroup, int kRun, bool kUpper, int... kLane>
ROIOPS_INLINE Vector<W> interleave(Vector<W> a, Vector<W> b, std::integer_sequence<int, kLane...>) {
#define ROIOPS_SOURCE_LANE                                                              \
  (kLane / kRun % 2 * kLanes<W> + kLane / kGroup * kGroup + (kUpper ? kGroup / 2 : 0) + \
   kLane % kGroup / (2 * kRun) * kRun + kLane % kRun)
  return shuffle<W, ROIOPS_SOURCE_LANE...>(a, b);
#undef ROIOPS_SOURCE_LANE
}

// If `kAdds`, the first row of each pair becomes the sum of both results.
template <class W, int kGroup, int kRun, int kDistance, bool kAdds>
ROIOPS_INLINE void interleave_rows(Vector<W> (&rows)[kLanes<W>]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<W>>{};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<W>; ++i) {
    if (i & kDistance) continue;
    const Vector<W> a = rows[i], b = rows[i | kDistance];
    rows[i] = interleave<W, kGroup, kRun, false>(a, b, lanes);
    rows[i | kDistance] = interleave<W, kGroup, kRun, true>(a, b, lanes);
    if (kAdds) rows[i] += rows[i | kDistance];
  }
}

// Transposes first within each 16 bytes, where shuffles are cheapest, and then between them.
template <class W, bool kAdds = false>
ROIOPS_INLINE void transpose(Vector<W> (&rows)[kLanes<W>]) {
  constexpr int kBlock = 16 / sizeof(W);
  if constexpr (kBlock == 4) interleave_rows<W, kBlock, 1, 2, kAdds>(rows);
  interleave_rows<W, kBlock, 1, 1, kAdds>(rows);
  if constexpr (kLanes<W> >= 2 * kBlock) interleave_rows<W, 2 * kBlock, kBlock, kBlock, kAdds>(rows);
  if constexpr (kLanes<W> >= 4 * kBlock) interleave_rows<W, 4 * kBlock, 2 * kBlock, 2 * kBlock, kAdds>(rows);
}

// Lane i is the sum of the lanes of rows[i], which are overwritten.
template <class W>
ROIOPS_INLINE Vector<W> sums_of_lanes(Vector<W> (&rows)[kLanes<W>]) {
  transpose<W, true>(rows);
  return rows[0];
}

}  // namespace roiops::cpu::ROIOPS_ISA
