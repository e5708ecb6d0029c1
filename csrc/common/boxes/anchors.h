// Base anchors repeated over a grid.
#pragma once

#include "common/boxes/box.h"

namespace roiops {

// `out` is ordered by row, column, then base anchor.
struct AnchorGrid {
  const Box<float>* base;
  int64_t base_count, rows, columns;
  float stride_y, stride_x, offset;
  Box<float>* out;
};

ROIOPS_INLINE Box<float> anchor_at(const AnchorGrid& p, int64_t row, int64_t column, int64_t index) {
  const float x = (static_cast<float>(column) + p.offset) * p.stride_x;
  const float y = (static_cast<float>(row) + p.offset) * p.stride_y;
  const Box<float> base = p.base[index];
  return {base.x1 + x, base.y1 + y, base.x2 + x, base.y2 + y};
}

namespace cpu {
void grid_anchors(const AnchorGrid& p, int threads);
}  // namespace cpu

namespace cuda {
void grid_anchors(const AnchorGrid& p, Stream stream);
}  // namespace cuda

}  // namespace roiops
