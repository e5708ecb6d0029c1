// An exponential function with the same bits on every device.
#pragma once

#include "common/scalar.h"

namespace roiops {

// e^x for x <= 0, within two units in the last place. The libraries of host and device differ in the last
// bit, which could reorder two scores. V is W or a CPU vector of it, and Bits is unsigned and as wide.
template <class W, class Bits, class V>
ROIOPS_INLINE V exp_of_negative(V x) {
  constexpr bool kWide = sizeof(W) == 8;
  constexpr W kRounder = kWide ? 0x1.8p52 : 0x1.8p23;
  x = greater(W(kWide ? -760 : -110) - V{}, x);
  const V rounded = x * W(1.4426950408889634) + kRounder, power = rounded - kRounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const V rest = (x - power * W(0x1.62e4p-1)) - power * W(1.4286068203094172321e-6);
  V tail{};
  if constexpr (kWide) {
    tail = rest * (1 / 6227020800.) + 1 / 479001600.;
    tail = ((tail * rest + 1 / 39916800.) * rest + 1 / 3628800.) * rest + 1 / 362880.;
    tail = (tail * rest + 1 / 40320.) * rest;
  }
  const V square = rest * rest;
  const V high = (tail + W(1 / 5040.)) * rest + W(1 / 720.), middle = rest * W(1 / 120.) + W(1 / 24.);
  const V series = ((high * square + middle) * square + (rest * W(1 / 6.) + W(0.5))) * square + rest + W(1);
  // 2^power is built 2^100 too large, so that a subnormal result is rounded once.
  const Bits exponent = bit_cast<Bits>(rounded) + (kWide ? 1123 : 227);
  return series * bit_cast<V>(exponent << (kWide ? 52 : 23)) * W(0x1p-100);
}

}  // namespace roiops
