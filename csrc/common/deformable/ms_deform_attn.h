// Multi-scale deformable attention. The cells of `value` are the levels one after another, row by row. For
// each head a query has some points on each level, and its output is their weighted sum.
#pragma once

#include "common/deformable/sampling.h"

namespace roiops {

constexpr int kMaxAttentionLevels = 32;

struct AttentionLevel {
  int height, width, first_cell;
  int first_point, points;  // among those of one query and head. `points` may be 0.
};

// `grad_value` has the type of `value`, and a backward pass writes all of it.
struct Attention : Sampled {
  AttentionLevel levels[kMaxAttentionLevels];
  int level_count, points;
  // On CUDA, int64 [level_count, 2] heights and widths in device memory may take the place of those above.
  // Nobody has checked them, so a kernel counts a cell that is not among `cells` as off the map, and a
  // level as empty if it starts at such a cell or a side is not from 1 to 2^24.
  const int64_t* shapes;
  const int64_t* starts;  // with `shapes`: each level's first cell, or null if they follow one another
  PointValues locations;  // dense [images, queries, heads, points, 2] as (x, y), from 0 to 1 across a level
  PointValues weights;    // dense [images, queries, heads, points]. Both gradients are wanted, or neither.
  // A point reads only the cell trunc(location * size + 0.5), clamped into the map, and `locations` gets a
  // gradient of 0. A point with a NaN still adds nothing.
  bool discrete;
};

template <class V>
ROIOPS_INLINE V attention_position(V location, V size) {
  return location * size - 0.5f;
}

// The position whose floor is the cell of a discrete point.
template <class V>
ROIOPS_INLINE V discrete_position(V location, V size) {
  return location == location ? clamp<V>(location * size + 0.5f, V{}, size - 1) : location;
}

namespace cpu {
void ms_deform_attn_forward(const Attention& p, int threads);
void ms_deform_attn_backward(const Attention& p, int threads);
}  // namespace cpu

namespace cuda {
void ms_deform_attn_forward(const Attention& p, const Queue& queue);
void ms_deform_attn_backward(const Attention& p, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
