// The arguments of box_iou_rotated. Its geometry is in rotated_box.h.
#pragma once

#include "common/boxes/rotated_box.h"

namespace roiops {

// For each image, out[i][j] is the overlap of first[i] and second[j]. Paired boxes are passed as a batch of
// images with one pair each.
struct RotatedIou {
  DType dtype;
  const void *first, *second;  // [images, rows, 5] and [images, columns, 5]
  int64_t images, rows, columns;
  Over over;
  void* out;

  ROIOPS_INLINE bool is_paired() const { return rows == 1 && columns == 1; }
};

// out[i] is the gradient of first[i], given that of each overlap. `grad` may have any strides. The gradient
// of the second boxes is the same call with the two swapped.
struct RotatedIouGradient : RotatedIou {
  const void* grad;
  int64_t image_stride, row_stride, column_stride;
};

namespace cpu {
void box_iou_rotated(const RotatedIou& p, int threads);
void box_iou_rotated_backward(const RotatedIouGradient& p, int threads);

// A rectangle of one image's matrix of pairs. If the boxes are paired, its rows number the pairs.
struct PairTile {
  int64_t image, begin_row, end_row, begin_column, end_column;
};

struct BoxIouRotatedKernels {
  void (*overlaps)(const RotatedIou& p, const PairTile& tile);
  void (*gradients)(const RotatedIouGradient& p, const PairTile& tile);  // of whole rows
};
}  // namespace cpu

namespace cuda {
void box_iou_rotated(const RotatedIou& p, const Queue& queue);
void box_iou_rotated_backward(const RotatedIouGradient& p, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
