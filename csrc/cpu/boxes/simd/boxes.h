// The IoU of one box with a vector of others.
#pragma once

#include "cpu/boxes/box_columns.h"
#include "cpu/simd/vector.h"

namespace roiops::cpu::ROIOPS_ISA {

template <class W, template <class> class Shape = Box>
ROIOPS_INLINE Shape<Vector<W>> in_every_lane(const Shape<W>& box) {
  Shape<Vector<W>> lanes;
  each_field(lanes, box, [](Vector<W>& to, W field) { to = splat<Vector<W>>(field); });
  return lanes;
}

template <class W, template <class> class Shape>
ROIOPS_INLINE Shape<Vector<W>> load_boxes(const Shape<W*>& boxes, int64_t first) {
  Shape<Vector<W>> lanes;
  each_field(lanes, boxes, [&](Vector<W>& to, const W* column) { to = load(column + first); });
  return lanes;
}

// Calls body(columns, first, count) for blocks of boxes that fit in L1, made proper and padded with points.
template <class W, class Body>
ROIOPS_INLINE void in_blocks(const void* boxes, int64_t begin, int64_t end, Body body) {
  constexpr int kBlock = 1024;
  W x1[kBlock], y1[kBlock], x2[kBlock], y2[kBlock];
  for (int64_t first = begin; first < end; first += kBlock) {
    const int count = static_cast<int>(lesser<int64_t>(kBlock, end - first));
    for (int i = 0; i < ceil_div(count, kLanes<W>) * kLanes<W>; ++i) {
      const Box<W> box = i < count ? proper_or_point(static_cast<const Box<W>*>(boxes)[first + i]) : Box<W>{};
      x1[i] = box.x1, y1[i] = box.y1, x2[i] = box.x2, y2[i] = box.y2;
    }
    body(BoxColumns<W>{x1, y1, x2, y2}, first, count);
  }
}

}  // namespace roiops::cpu::ROIOPS_ISA
