// Overlap and delta coding of (x1, y1, x2, y2) boxes.
#pragma once

#include "common/devices.h"
#include "common/scalar.h"

namespace roiops {

constexpr int kMaxLevels = 8;  // of a feature pyramid

template <class W>
struct Box {
  W x1, y1, x2, y2;
};

template <class W>
ROIOPS_INLINE W area(const Box<W>& box) {
  return (box.x2 - box.x1) * (box.y2 - box.y1);
}

// False for a box that is empty, inverted or not finite.
template <class W>
ROIOPS_INLINE bool is_proper(const Box<W>& box) {
  const W width = box.x2 - box.x1, height = box.y2 - box.y1;
  return width > 0 && height > 0 && is_finite(width * height);
}

// An improper box becomes a point, which overlaps nothing. The functions below rely on this.
template <class W>
ROIOPS_INLINE Box<W> proper_or_point(const Box<W>& box) {
  return is_proper(box) ? box : Box<W>{};
}

// W may be a CPU vector, here and in `iou`.
template <class W>
ROIOPS_INLINE W intersection(const Box<W>& a, const Box<W>& b) {
#ifdef __CUDA_ARCH__  // one instruction each there, and the same where nothing is NaN
  return fmax(W{}, fmin(a.x2, b.x2) - fmax(a.x1, b.x1)) * fmax(W{}, fmin(a.y2, b.y2) - fmax(a.y1, b.y1));
#else
  const W width = greater(W{}, lesser(a.x2, b.x2) - greater(a.x1, b.x1));
  const W height = greater(W{}, lesser(a.y2, b.y2) - greater(a.y1, b.y1));
  return width * height;
#endif
}

template <class W>
ROIOPS_INLINE W iou(const Box<W>& a, const Box<W>& b) {
  const W shared = intersection(a, b);
  return greater(W{}, shared / (area(a) + area(b) - shared));  // 0 / 0 gives 0
}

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

// Adds the gradient by `a`, which is from `proper_or_point`. It reads `grad` only if the boxes overlap.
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

// The sum over the pairs of `row`, which counts through all images.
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

struct DeltaWeights {
  double x, y, width, height;
};

template <class W>
struct Delta {
  W x, y, width, height;
};

// Boxes to deltas or back. Each anchor serves `per_anchor` consecutive rows of `in` and `out`.
struct BoxCoding {
  DType dtype;
  const void *in, *anchors;
  int64_t rows, per_anchor;
  DeltaWeights weights;
  void* out;
};

template <class W>
ROIOPS_INLINE Delta<W> encode(const Box<W>& box, const Box<W>& anchor, const DeltaWeights& weights) {
  const W width = box.x2 - box.x1, height = box.y2 - box.y1;
  const W anchor_width = anchor.x2 - anchor.x1, anchor_height = anchor.y2 - anchor.y1;
  const W right = (box.x1 + width / 2) - (anchor.x1 + anchor_width / 2);
  const W down = (box.y1 + height / 2) - (anchor.y1 + anchor_height / 2);
  return {W(weights.x) * right / anchor_width, W(weights.y) * down / anchor_height,
          W(weights.width) * log(width / anchor_width), W(weights.height) * log(height / anchor_height)};
}

template <class W>
ROIOPS_INLINE Box<W> decode(const Delta<W>& delta, const Box<W>& anchor, const DeltaWeights& weights) {
  const W cap = W(4.135166556742356);  // ln(1000 / 16)
  const W anchor_width = anchor.x2 - anchor.x1, anchor_height = anchor.y2 - anchor.y1;
  const W x = delta.x / W(weights.x) * anchor_width + (anchor.x1 + anchor_width / 2);
  const W y = delta.y / W(weights.y) * anchor_height + (anchor.y1 + anchor_height / 2);
  const W half_width = exp(lesser(delta.width / W(weights.width), cap)) * anchor_width / 2;
  const W half_height = exp(lesser(delta.height / W(weights.height), cap)) * anchor_height / 2;
  return {x - half_width, y - half_height, x + half_width, y + half_height};
}

template <class W>
ROIOPS_INLINE void encode_row(const BoxCoding& p, int64_t row) {
  const Box<W> anchor = static_cast<const Box<W>*>(p.anchors)[row / p.per_anchor];
  static_cast<Delta<W>*>(p.out)[row] = encode(static_cast<const Box<W>*>(p.in)[row], anchor, p.weights);
}

template <class W>
ROIOPS_INLINE void decode_row(const BoxCoding& p, int64_t row) {
  const Box<W> anchor = static_cast<const Box<W>*>(p.anchors)[row / p.per_anchor];
  static_cast<Box<W>*>(p.out)[row] = decode(static_cast<const Delta<W>*>(p.in)[row], anchor, p.weights);
}

namespace cpu {
void box_iou(const BoxIou& p, int threads);
void box_iou_backward(const BoxIouGradient& p, int threads);
void encode_boxes(const BoxCoding& p, int threads);
void decode_boxes(const BoxCoding& p, int threads);
}  // namespace cpu

namespace cuda {
void box_iou(const BoxIou& p, Stream stream);
void box_iou_backward(const BoxIouGradient& p, const Queue& queue);
void encode_boxes(const BoxCoding& p, Stream stream);
void decode_boxes(const BoxCoding& p, Stream stream);
}  // namespace cuda

}  // namespace roiops
