// The arguments of box_iou, and the gradient of one IoU.
#pragma once

#include "common/boxes/box.h"

namespace roiops {

// For each image, out[i][j] is the IoU of first[i] and second[j].
struct BoxIou {
  DType dtype;
  const void *first, *second;
  int64_t images, rows, columns;
  void* out;

  ROIOPS_INLINE BoxIou of_image(int64_t image) const {
    const int64_t bytes = image * (dtype == DType::kFloat64 ? sizeof(double) : sizeof(float));
    return {dtype,
            static_cast<const char*>(first) + 4 * rows * bytes,
            static_cast<const char*>(second) + 4 * columns * bytes,
            1,
            rows,
            columns,
            static_cast<char*>(out) + rows * columns * bytes};
  }
};

// out[i] is the gradient of first[i], given that of each IoU. `grad` may have any strides.
struct BoxIouGradient : BoxIou {
  const void* grad;
  int64_t image_stride, row_stride, column_stride;
};

// Adds the gradient with respect to `a`, which comes from `proper_or_point`. It reads `grad` only if the
// boxes overlap.
template <class W>
ROIOPS_INLINE void add_iou_gradient(const Box<W>& a, const Box<W>& b, const W* grad, Box<W>& sum) {
  const W width = lesser(a.x2, b.x2) - greater(a.x1, b.x1), height = lesser(a.y2, b.y2) - greater(a.y1, b.y1);
  if (!(lesser(width, height) > 0 && width * height > 0 && is_proper(b))) return;
  // The edge that lies further in bounds the overlap, and equal edges share the gradient.
  const auto bounds = [](W low, W high) { return low < high ? W(1) : low == high ? W(0.5) : W(0); };
  const W total = area(a) + area(b) - width * height, scaled = *grad / total;
  const W by_area = scaled * (width * height / total), by_overlap = scaled + by_area;
  const W across = by_area * (a.y2 - a.y1), down = by_area * (a.x2 - a.x1);
  sum.x1 += across - by_overlap * height * bounds(b.x1, a.x1);
  sum.y1 += down - by_overlap * width * bounds(b.y1, a.y1);
  sum.x2 += by_overlap * height * bounds(a.x2, b.x2) - across;
  sum.y2 += by_overlap * width * bounds(a.y2, b.y2) - down;
}

// Sums the gradient over the pairs of `row`. Rows are numbered through all images.
template <class W>
ROIOPS_INLINE Box<W> iou_gradient(const BoxIouGradient& p, int64_t row) {
  const int64_t image = row / p.rows;
  const Box<W> a = proper_or_point(static_cast<const Box<W>*>(p.first)[row]);
  const Box<W>* others = static_cast<const Box<W>*>(p.second) + image * p.columns;
  const W* grads = static_cast<const W*>(p.grad) + image * p.image_stride + row % p.rows * p.row_stride;
  Box<W> sum{};
  for (int64_t column = 0; column < p.columns; ++column) {
    add_iou_gradient(a, others[column], grads + column * p.column_stride, sum);
  }
  return sum;
}

namespace cpu {
void box_iou(const BoxIou& p, int threads);
void box_iou_backward(const BoxIouGradient& p, int threads);

struct BoxIouKernels {
  void (*rows)(const BoxIou& p, int64_t begin_row, int64_t end_row);
};
}  // namespace cpu

namespace cuda {
void box_iou(const BoxIou& p, Stream stream);
void box_iou_backward(const BoxIouGradient& p, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
