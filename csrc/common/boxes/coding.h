// R-CNN's coding of a box as four deltas from an anchor: encode_boxes and decode_boxes.
#pragma once

#include "common/boxes/box.h"

namespace roiops {

struct DeltaWeights {
  double x, y, width, height;
};

template <class W>
struct Delta {
  W x, y, width, height;
};

// The arguments of either direction. Each anchor serves `per_anchor` consecutive rows of `in` and `out`.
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
void encode_boxes(const BoxCoding& p, int threads);
void decode_boxes(const BoxCoding& p, int threads);
}  // namespace cpu

namespace cuda {
void encode_boxes(const BoxCoding& p, Stream stream);
void decode_boxes(const BoxCoding& p, Stream stream);
}  // namespace cuda

}  // namespace roiops
