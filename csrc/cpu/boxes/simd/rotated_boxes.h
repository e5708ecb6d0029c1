// The overlaps of vectors of rotated boxes, lane by lane, with the bits that `overlap` gives for one pair.
#pragma once

#include "cpu/boxes/simd/boxes.h"

namespace roiops::cpu::ROIOPS_ISA {

template <class W>
using PreparedLanes = PreparedBox<Vector<W>>;

// Whether a comparison held in some lane.
template <class Mask>
ROIOPS_INLINE bool in_some_lane(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  uint64_t all = 0;
  for (size_t i = 0; i < sizeof mask; i += 8) all |= load_bits<uint64_t>(reinterpret_cast<char*>(&mask) + i);
  return all;
#endif
}

// Prepares up to a vector of boxes. Lanes past `count` are empty.
template <class W>
ROIOPS_INLINE PreparedLanes<W> load_prepared(const RotatedBox<W>* boxes, int64_t count) {
  W x[kLanes<W>] = {}, y[kLanes<W>] = {}, width[kLanes<W>] = {}, height[kLanes<W>] = {},
    degrees[kLanes<W>] = {};
  const auto take = [&](int i) {
    x[i] = boxes[i].x, y[i] = boxes[i].y, width[i] = boxes[i].width, height[i] = boxes[i].height;
    degrees[i] = boxes[i].degrees;
  };
  if (count >= kLanes<W>) {
    for (int i = 0; i < kLanes<W>; ++i) take(i);
  } else {
    for (int i = 0; i < count; ++i) take(i);
  }
  if (in_some_lane(rotated::magnitude(load(degrees)) >= W(0x1p20))) {
    for (W& angle : degrees) angle = reduce_angle(angle);
  }
  return prepare_reduced<Vector<W>>({load(x), load(y), load(width), load(height), load(degrees)});
}

// One half of a vector of floats, as doubles.
ROIOPS_INLINE Vector<double> half_of(const Vector<float>& value, int half) {
  const auto part =
      load_bits<Lanes<float, double>>(reinterpret_cast<const float*>(&value) + half * kLanes<double>);
  return __builtin_convertvector(part, Vector<double>);
}

ROIOPS_INLINE PreparedLanes<double> half_of(const PreparedLanes<float>& box, int half) {
  return prepare_in_doubles(half_of(box.x, half), half_of(box.y, half), half_of(box.half_width, half),
                            half_of(box.half_height, half), half_of(box.degrees, half));
}

ROIOPS_INLINE Vector<float> joined(Vector<double> low, Vector<double> high) {
  const Lanes<float, double> halves[] = {__builtin_convertvector(low, Lanes<float, double>),
                                         __builtin_convertvector(high, Lanes<float, double>)};
  return load_bits<Vector<float>>(halves);
}

// The geometry's code is long, so this is its only copy.
template <class W>
__attribute__((noinline)) Overlap<Vector<W>> estimates(const PreparedLanes<W>& first,
                                                       const PreparedLanes<W>& second, Over over) {
  return estimate_overlap(first, second, over);
}

template <class W>
ROIOPS_INLINE Vector<W> overlaps(const PreparedLanes<W>& first, const PreparedLanes<W>& second, Over over) {
  const Overlap<Vector<W>> estimate = estimates<W>(first, second, over);
  if constexpr (sizeof(W) == 4) {
    if (in_some_lane(estimate.needs_doubles > 0)) {
      Vector<double> exact[2] = {};
      for (int half = 0; half < 2; ++half) {
        if (in_some_lane(half_of(estimate.needs_doubles, half) > 0))
          exact[half] = estimates<double>(half_of(first, half), half_of(second, half), over).ratio;
      }
      return estimate.needs_doubles > 0 ? joined(exact[0], exact[1]) : estimate.ratio;
    }
  }
  return estimate.ratio;
}

}  // namespace roiops::cpu::ROIOPS_ISA
