// The cosine and sine of an angle in degrees. Libraries round these differently, so they are made here of
// sums and products, which give the same bits on every device.
#pragma once

#include <utility>

#include "common/scalar.h"

namespace roiops {

// W itself, or the type of its lanes if it is a CPU vector.
template <class W, class = void>
struct LaneOf {
  using type = W;
};

template <class W>
struct LaneOf<W, std::enable_if_t<!std::is_arithmetic_v<W>>> {
  using type = std::decay_t<decltype(std::declval<W>()[0])>;
};

template <class W>
using Lane = typename LaneOf<W>::type;

template <class W>
struct Rotation {
  W cos, sin;
};

// Reduces an angle, without rounding, to a range that the functions below can take. An angle that is not
// finite gives NaN.
template <class W>
ROIOPS_INLINE W reduce_angle(W degrees) {
  return degrees < W(0x1p20) && degrees > W(-0x1p20) ? degrees : W(fmod(double(degrees), 360.0));
}

// The magnitude must be below 2^22. W may be a CPU vector, here and in the next two functions.
template <class W>
ROIOPS_INLINE W nearest_integer(W value) {
  const Lane<W> shift = Lane<W>(sizeof(Lane<W>) == 8 ? 0x1.8p52 : 0x1.8p23);  // its last bit is worth 1
  return (value + shift) - shift;
}

// Taylor series are accurate to the last bit for up to about 45 degrees either way.
template <class W>
ROIOPS_INLINE Rotation<W> small_rotation(W degrees) {
  using E = Lane<W>;
  const W x = degrees * E(0.017453292519943295), xx = x * x;
  W even = W{} + E(1. / 40320), odd = W{} + E(1. / 362880);
  if constexpr (sizeof(E) == 8) {
    even -=
        xx * (1. / 3628800 - xx * (1. / 479001600 - xx * (1. / 87178291200 - xx * (1. / 20922789888000))));
    odd -= xx * (1. / 39916800 - xx * (1. / 6227020800 - xx * (1. / 1307674368000)));
  }
  return {E(1) - xx * (E(0.5) - xx * (E(1. / 24) - xx * (E(1. / 720) - xx * even))),
          x - x * xx * (E(1. / 6) - xx * (E(1. / 120) - xx * (E(1. / 5040) - xx * odd)))};
}

// The angle must come from `reduce_angle`. Subtracting multiples of 90 degrees rounds nothing.
template <class W>
ROIOPS_INLINE Rotation<W> rotation_of_reduced(W degrees) {
  using E = Lane<W>;
  const W quarters = nearest_integer(degrees * E(1. / 90));
  const Rotation<W> rest = small_rotation(degrees - quarters * E(90));
  const W last = quarters - nearest_integer(quarters * E(0.25)) * E(4), squared = last * last;  // -2 to 2
  const W sign = E(1) - squared * E(0.5);
  return {squared == E(1) ? W{} - last * rest.sin : sign * rest.cos,
          squared == E(1) ? last * rest.cos : sign * rest.sin};
}

// The result is exact at multiples of 90 degrees, and NaN for an angle that is not finite.
template <class W>
ROIOPS_INLINE Rotation<W> rotation_of(W degrees) {
  return rotation_of_reduced(reduce_angle(degrees));
}

}  // namespace roiops
