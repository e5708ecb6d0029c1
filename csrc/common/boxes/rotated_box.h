// The overlap of (cx, cy, w, h, angle) boxes, and its gradient.
//
// The larger box is put in the frame of the smaller, which is then [-a, a] x [-b, b]. The intersection is the
// integral of clamp(y, -b, b) over clamp(x, -a, a) around the larger box's four edges. That is continuous in
// every argument, so edges that coincide are no special case. It lists no vertices and has no branches, so
// one template serves CUDA threads and CPU vectors. A separating-axis test gives the exact zeros. The
// gradient comes from the length of each edge that lies in the other box.
//
// Sines and cosines come from common/angle.h, so every device gives the same bits. Each pair also bounds its
// own rounding error, and is computed again in doubles if floats may not be enough: above an aspect ratio of
// about 45, for a box that is very small beside the other, or at extreme sizes.
//
// W may be a CPU vector, except in the functions whose comments speak of one box or one pair.
#pragma once

#include "common/angle.h"
#include "common/boxes/box.h"

namespace roiops {

// The point (u, v) of its own frame lies at (x + u cos + v sin, y - u sin + v cos).
template <class W>
struct RotatedBox {
  W x, y, width, height, degrees;
};

// A rotated box with its half sides, cosine and sine computed once for all its pairs. All zeros is the empty
// box, which overlaps nothing.
template <class W>
struct PreparedBox {
  W x, y, half_width, half_height, degrees, cos, sin;
};

// The area by which the intersection is divided.
enum class Over : int { kUnion, kFirst, kSecond };

namespace rotated {

template <class W>
constexpr bool kInDoubles = sizeof(Lane<W>) == 8;

#ifdef __CUDA_ARCH__  // one instruction each there, and the same where nothing is NaN
template <class W>
ROIOPS_INLINE W least(W a, W b) {
  return fmin(a, b);
}
template <class W>
ROIOPS_INLINE W most(W a, W b) {
  return fmax(a, b);
}
template <class W>
ROIOPS_INLINE W magnitude(W a) {
  return fabs(a);
}
#else
template <class W>
ROIOPS_INLINE W least(W a, W b) {
  return lesser(a, b);
}
template <class W>
ROIOPS_INLINE W most(W a, W b) {
  return greater(a, b);
}
template <class W>
ROIOPS_INLINE W magnitude(W a) {
  return greater(a, -a);
}
#endif

template <class W>
ROIOPS_INLINE W between(W value, W low, W high) {
  return least(high, most(low, value));
}

template <class W>
ROIOPS_INLINE W constant(double value) {
  return W{} + Lane<W>(value);
}

template <class W>
ROIOPS_INLINE W area(const PreparedBox<W>& box) {
  return box.half_width * box.half_height * Lane<W>(4);
}

// Gives `a` where `key` is negative, and `b` elsewhere.
template <class W>
ROIOPS_INLINE PreparedBox<W> pick(W key, const PreparedBox<W>& a, const PreparedBox<W>& b) {
  const auto first = key < W{};
  return {first ? a.x : b.x,
          first ? a.y : b.y,
          first ? a.half_width : b.half_width,
          first ? a.half_height : b.half_height,
          first ? a.degrees : b.degrees,
          first ? a.cos : b.cos,
          first ? a.sin : b.sin};
}

// The result is negative if `a` is the smaller box. Only equal boxes tie, so no result depends on which of a
// pair is first.
template <class W>
ROIOPS_INLINE W compare(const PreparedBox<W>& a, const PreparedBox<W>& b) {
  W key = area(a) - area(b);
  key = key == W{} ? a.x - b.x : key;
  key = key == W{} ? a.y - b.y : key;
  key = key == W{} ? a.degrees - b.degrees : key;
  key = key == W{} ? a.half_width - b.half_width : key;
  return key == W{} ? a.half_height - b.half_height : key;
}

// A box seen from another: its centre (u, v), and its axes (cos, sin) and (-sin, cos).
// v is mirrored where that keeps cos and sin from being negative.
template <class W>
struct View {
  W u, v, cos, sin, mirror;
};

template <class W>
ROIOPS_INLINE View<W> view_from(const PreparedBox<W>& frame, const PreparedBox<W>& box) {
  const W dx = box.x - frame.x, dy = box.y - frame.y, one = constant<W>(1);
  const W cos = box.cos * frame.cos + box.sin * frame.sin, sin = box.cos * frame.sin - box.sin * frame.cos;
  const W mirror = cos * sin < W{} ? -one : one, c = magnitude(cos), s = magnitude(sin);
  const W slight = constant<W>(kInDoubles<W> ? 0x1p-27 : 0x1p-13);  // a sine whose cosine rounds to 1
  return {dx * frame.cos - dy * frame.sin, (dx * frame.sin + dy * frame.cos) * mirror, s < slight ? one : c,
          c < slight ? one : s, mirror};
}

// Replaces a divisor of 0 by a tiny number.
template <class W>
ROIOPS_INLINE W above_zero(W value) {
  return most(value, constant<W>(kInDoubles<W> ? 1e-300 : 1e-30));
}

// The integral of clamp(y, -b, b) from `left` to `right`, along the rising line through (x, y).
template <class W>
ROIOPS_INLINE W under_edge(W x, W y, W slope, W per_slope, W left, W right, W b) {
  const W enters = between(x - (b + y) * per_slope, left, right);
  const W leaves = between(x + (b - y) * per_slope, left, right);
  const W middle = between(y + ((enters + leaves) * Lane<W>(0.5) - x) * slope, -b, b);
  return b * ((right - leaves) - (enters - left)) + middle * (leaves - enters);
}

template <class W>
ROIOPS_INLINE W shared_area(const PreparedBox<W>& frame, const PreparedBox<W>& box, const View<W>& view) {
  const W a = frame.half_width, b = frame.half_height;
  const W pc = box.half_width * view.cos, ps = box.half_width * view.sin;
  const W qc = box.half_height * view.cos, qs = box.half_height * view.sin;
  // The corners that lie furthest left, up, down and right.
  const W left_x = view.u - (pc + qs), left_y = view.v + (qc - ps);
  const W top_x = view.u + (pc - qs), top_y = view.v + (ps + qc);
  const W bottom_x = view.u - (pc - qs), bottom_y = view.v - (ps + qc);
  const W left = between(left_x, -a, a), right = between(view.u + (pc + qs), -a, a);
  const W top = between(top_x, -a, a), bottom = between(bottom_x, -a, a);
  const W tan = view.sin / above_zero(view.cos), cot = view.cos / above_zero(view.sin);
  // An edge that falls is one that rises, upside down.
  return (under_edge(left_x, left_y, tan, cot, left, top, b) -
          under_edge(top_x, -top_y, cot, tan, top, right, b)) +
         (under_edge(left_x, -left_y, cot, tan, left, bottom, b) -
          under_edge(bottom_x, bottom_y, tan, cot, bottom, right, b));
}

// The separating-axis test. It gives how far the boxes reach into each other along the axis that separates
// them best, which is negative if they are apart.
template <class W>
ROIOPS_INLINE W depth(const PreparedBox<W>& frame, const PreparedBox<W>& box, const View<W>& view) {
  const W a = frame.half_width, b = frame.half_height, p = box.half_width, q = box.half_height;
  const W dx = box.x - frame.x, dy = box.y - frame.y, c = view.cos, s = view.sin;
  return least(least(a + (p * c + q * s) - magnitude(view.u), b + (p * s + q * c) - magnitude(view.v)),
               least(p + (a * c + b * s) - magnitude(dx * box.cos - dy * box.sin),
                     q + (a * s + b * c) - magnitude(dx * box.sin + dy * box.cos)));
}

// The part of an edge that lies in another box.
template <class W>
struct Span {
  W from, to, weight;

  // Keeps the t for which |t * rate + offset| is within `half`. Edges that coincide share the gradient.
  ROIOPS_INLINE void clip(W rate, W per_rate, W offset, W half) {
    const W slack = half - magnitude(offset);
    const W parallel = slack > W{} ? weight : slack == W{} ? weight * Lane<W>(0.5) : W{};
    from = rate > W{} ? most(from, -(half + offset) * per_rate) : from;
    to = rate > W{} ? least(to, (half - offset) * per_rate) : to;
    weight = rate > W{} ? weight : parallel;
  }

  ROIOPS_INLINE W length() const { return to > from ? (to - from) * weight : W{}; }
  ROIOPS_INLINE W moment() const { return to > from ? length() * (from + to) * Lane<W>(0.5) : W{}; }
};

}  // namespace rotated

// A box that is empty, inverted or not finite becomes the empty one. Its angle is from `reduce_angle`.
template <class W>
ROIOPS_INLINE PreparedBox<W> prepare_reduced(const RotatedBox<W>& box) {
  const W half_width = box.width * Lane<W>(0.5), half_height = box.height * Lane<W>(0.5);
  W zero_if_finite = (box.x - box.x) + (box.y - box.y) + (box.degrees - box.degrees);
  zero_if_finite += (half_width - half_width) + (half_height - half_height);
  if constexpr (rotated::kInDoubles<W>) zero_if_finite += box.width * box.height * 0.0;
  const W thinnest = lesser(half_width, half_height) + zero_if_finite;
  const Rotation<W> rotation = rotation_of_reduced(box.degrees);
  return rotated::pick(-thinnest,
                       {box.x, box.y, half_width, half_height, box.degrees, rotation.cos, rotation.sin},
                       PreparedBox<W>{});
}

// Prepares one box.
template <class W>
ROIOPS_INLINE PreparedBox<W> prepare_rotated(const RotatedBox<W>& box) {
  return prepare_reduced<W>({box.x, box.y, box.width, box.height, reduce_angle(box.degrees)});
}

// Prepares the same box again, with its cosine and sine in the precision of D, which holds doubles.
template <class D>
ROIOPS_INLINE PreparedBox<D> prepare_in_doubles(D x, D y, D half_width, D half_height, D degrees) {
  const Rotation<D> rotation = rotation_of_reduced(degrees);
  return {x, y, half_width, half_height, degrees, rotation.cos, rotation.sin};
}

ROIOPS_INLINE PreparedBox<double> in_doubles(const PreparedBox<float>& box) {
  return prepare_in_doubles<double>(box.x, box.y, box.half_width, box.half_height, box.degrees);
}

// Gives the upright bounding box, for `may_overlap`. That of the empty box is inverted.
template <class W>
ROIOPS_INLINE Box<W> bounds(const PreparedBox<W>& box) {
  const W c = rotated::magnitude(box.cos) + Lane<W>(1e-6), s = rotated::magnitude(box.sin) + Lane<W>(1e-6);
  const W none = rotated::constant<W>(-INFINITY);
  const W across = box.half_width > W{} ? box.half_width * c + box.half_height * s : none;
  const W down = box.half_width * s + box.half_height * c;
  return {box.x - across, box.y - down, box.x + across, box.y + down};
}

// This is false only for the bounds of boxes whose overlap is 0. Rounding may make bounds touch that truly
// cross.
template <class W>
ROIOPS_INLINE auto may_overlap(const Box<W>& a, const Box<W>& b) {
  return (a.x1 <= b.x2) & (b.x1 <= a.x2) & (a.y1 <= b.y2) & (b.y1 <= a.y2);
}

template <class W>
struct Overlap {
  W ratio;
  W needs_doubles;  // above 0 if the pair must be worked out again in doubles
};

template <class W>
ROIOPS_INLINE Overlap<W> estimate_overlap(const PreparedBox<W>& first, const PreparedBox<W>& second,
                                          Over over) {
  using namespace rotated;
  using E = Lane<W>;
  // In the smaller box's frame, rounding is relative to that box.
  const W order = compare(first, second);
  const PreparedBox<W> small = pick(order, first, second), large = pick(order, second, first);
  const View<W> view = view_from(small, large);
  const W shared = between(shared_area(small, large, view), W{}, area(small));
  const W whole = over == Over::kUnion ? area(large) + (area(small) - shared)
                                       : area(over == Over::kFirst ? first : second);
  const W small_reach = small.half_width + small.half_height,
          large_reach = large.half_width + large.half_height;
  const W reach = small_reach + large_reach, shorter = least(small_reach, large_reach);
  const W inside = depth(small, large, view);
  // The most by which `inside` is off. Boxes that only seem to overlap, by less, get an exact 0.
  W error_bound = reach * E(kInDoubles<W> ? 0x1p-50 : 0x1p-21), needs_doubles{};
  if constexpr (kInDoubles<W>) {
    error_bound = least(error_bound, least(least(small.half_width, small.half_height),
                                           least(large.half_width, large.half_height)) *
                                         0x1p-16);
  } else {
    // The area is off by up to `error_bound` times the length of the overlap.
    const W risk = reach < E(1e18) ? reach * shorter + E(1e-30) - whole * E(24) : constant<W>(1);
    needs_doubles = inside < -error_bound - E(1e-30) ? W{} : shorter > W{} ? risk : W{};
  }
  return {inside > error_bound ? most(W{}, shared / whole) : W{}, needs_doubles};  // 0 / 0 gives 0
}

// The gradient of the pair's `ratio` with respect to `first`. The intersection grows as fast as the parts of
// this box's edges that lie in the other move outwards.
template <class W>
ROIOPS_INLINE RotatedBox<W> estimate_gradient(const PreparedBox<W>& first, const PreparedBox<W>& second,
                                              Over over, W ratio) {
  using namespace rotated;
  using E = Lane<W>;
  const View<W> view = view_from(first, second);
  const W a = first.half_width, b = first.half_height, p = second.half_width, q = second.half_height;
  const W one = constant<W>(1), c = view.cos, s = view.sin, per_c = one / above_zero(c),
          per_s = one / above_zero(s);
  const W along = view.u * c + view.v * s, across = view.v * c - view.u * s;
  Span<W> right{-b, b, one}, left = right, top{-a, a, one}, bottom = top;
  right.clip(s, per_s, a * c - along, p), right.clip(c, per_c, -(a * s) - across, q);
  left.clip(s, per_s, -(a * c) - along, p), left.clip(c, per_c, a * s - across, q);
  top.clip(c, per_c, b * s - along, p), top.clip(s, per_s, across - b * c, q);
  bottom.clip(c, per_c, -(b * s) - along, p), bottom.clip(s, per_s, across + b * c, q);
  const W by_u = right.length() - left.length(), by_v = (top.length() - bottom.length()) * view.mirror;
  const W by_angle = ((right.moment() - left.moment()) - (top.moment() - bottom.moment())) * view.mirror;
  // What the ratio gains with the shared area, and loses with this box's own.
  const W per_whole = over == Over::kUnion ? (one + ratio) / (area(first) + area(second))
                                           : one / area(over == Over::kFirst ? first : second);
  const W gain = over == Over::kUnion ? per_whole * (one + ratio) : per_whole;
  const W loss = over == Over::kSecond ? W{} : per_whole * ratio;
  return {gain * (by_u * first.cos + by_v * first.sin), gain * (by_v * first.cos - by_u * first.sin),
          gain * ((right.length() + left.length()) * E(0.5)) - loss * (b + b),
          gain * ((top.length() + bottom.length()) * E(0.5)) - loss * (a + a),
          gain * by_angle * E(0.017453292519943295)};
}

// `gradient` times `factor`, or 0 for a pair that does not overlap, whatever those two hold.
template <class W>
ROIOPS_INLINE RotatedBox<W> weighted(const RotatedBox<W>& gradient, W factor, W ratio) {
  const auto counts = ratio > W{};
  return {counts ? gradient.x * factor : W{}, counts ? gradient.y * factor : W{},
          counts ? gradient.width * factor : W{}, counts ? gradient.height * factor : W{},
          counts ? gradient.degrees * factor : W{}};
}

template <class W>
ROIOPS_INLINE void operator+=(RotatedBox<W>& sum, const RotatedBox<W>& term) {
  sum.x += term.x, sum.y += term.y, sum.width += term.width, sum.height += term.height;
  sum.degrees += term.degrees;
}

// The overlap of one pair, with the same bits on every device.
template <class W>
ROIOPS_INLINE W overlap(const PreparedBox<W>& first, const PreparedBox<W>& second, Over over = Over::kUnion) {
  const Overlap<W> estimate = estimate_overlap(first, second, over);
  if constexpr (sizeof(W) == 4) {
    if (estimate.needs_doubles > 0) return W(overlap(in_doubles(first), in_doubles(second), over));
  }
  return estimate.ratio;
}

// What one pair adds to the gradient of `first`, given that of its overlap.
template <class W>
ROIOPS_INLINE RotatedBox<W> overlap_gradient(const PreparedBox<W>& first, const PreparedBox<W>& second,
                                             Over over, W grad) {
  const Overlap<W> estimate = estimate_overlap(first, second, over);
  if constexpr (sizeof(W) == 4) {
    if (estimate.needs_doubles > 0) {
      const RotatedBox<double> g =
          overlap_gradient<double>(in_doubles(first), in_doubles(second), over, grad);
      return {W(g.x), W(g.y), W(g.width), W(g.height), W(g.degrees)};
    }
  }
  if (!(estimate.ratio > 0)) return {};
  return weighted(estimate_gradient(first, second, over, estimate.ratio), grad, estimate.ratio);
}

}  // namespace roiops
