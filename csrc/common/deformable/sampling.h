// What deformable attention and convolution share. Each query reads some points of channel-last maps with
// bilinear weights, and sums them. The ops differ only in where their points come from.
#pragma once

#include "common/devices.h"
#include "common/scalar.h"

namespace roiops {

// No size is 0. One image of `value`, with its strides, spans fewer than 2^31 elements.
struct Sampled {
  DType dtype;
  int images, cells, heads, channels;
  int64_t queries;
  const void* value;  // [images, cells, heads, channels], with adjacent channels
  int64_t image_stride, cell_stride, head_stride;
  void* out;         // dense [images, queries, heads, channels]: the output, or its gradient
  void* grad_value;  // dense in the shape of `value`, or null if it is not wanted
};

// Coordinates or weights of points. They have the maps' type T or, as under autocast, its working precision.
struct PointValues {
  const void* data;
  void* grad;  // dense, in the same type. A backward pass writes all of it, unless it is null.
  bool wide;   // whether that type is the working precision

  template <class T>
  ROIOPS_INLINE Work<T> read(int64_t index) const {
    return wide ? static_cast<const Work<T>*>(data)[index] : widen(static_cast<const T*>(data)[index]);
  }

  template <class T>
  ROIOPS_INLINE void write_grad(int64_t index, Work<T> value) const {
    if (wide) {
      static_cast<Work<T>*>(grad)[index] = value;
    } else {
      static_cast<T*>(grad)[index] = narrow<T>(value);
    }
  }
};

// In the functions below V is a number or a CPU vector. A position counts cells, from the first one's centre.

// A point that is not inside on both axes adds nothing and has no gradient. NaN is never inside. A point at
// exactly -1 has the value 0 but a slope, which `slope_at_edge` lets a backward pass count.
template <class V>
ROIOPS_INLINE auto is_inside(V position, V size, bool slope_at_edge = false) {
  return (slope_at_edge ? position >= -1 : position > -1) & (position < size);
}

// Where a point lies among its four cells, which go in row order. A cell off the map counts as 0, whatever
// the map holds, so it is not read.
template <class V>
struct Bilinear {
  V right, down;  // from 0 to 1

  ROIOPS_INLINE V weight(int corner) const {
    return (corner & 1 ? right : 1 - right) * (corner & 2 ? down : 1 - down);
  }

  // These take a number for each cell, such as its dot product with the output's gradient.
  ROIOPS_INLINE V of(const V (&at)[4]) const {
    return (at[0] * (1 - right) + at[1] * right) * (1 - down) + (at[2] * (1 - right) + at[3] * right) * down;
  }
  ROIOPS_INLINE V slope_x(const V (&at)[4]) const {
    return (at[1] - at[0]) * (1 - down) + (at[3] - at[2]) * down;
  }
  ROIOPS_INLINE V slope_y(const V (&at)[4]) const {
    return (at[2] - at[0]) * (1 - right) + (at[3] - at[1]) * right;
  }
};

}  // namespace roiops
