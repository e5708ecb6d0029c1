// The proposal stage of a region proposal network.
#pragma once

#include "common/boxes/coding.h"
#include "common/nms/nms.h"

namespace roiops {

// There is at least one image and one candidate, and `post_nms` is not 0.
struct Propose {
  DType box_dtype, score_dtype;
  const void *anchors, *scores, *deltas;  // [count, 4], [images, count], [images, count, 4]
  const void* image_sizes;                // [images, 2], as height and width in the boxes' precision
  int64_t images, count;
  int level_count;
  int64_t level_ends[kMaxLevels];
  int64_t pre_nms;     // for each level
  int64_t candidates;  // what that leaves of all levels
  int64_t post_nms;
  double iou_threshold, min_size;
  void *out_boxes, *out_scores;  // [images, post_nms, 4] and [images, post_nms], padded with 0
  int64_t* out_counts;
};

ROIOPS_INLINE int level_of(const Propose& p, int64_t anchor) {
  int level = 0;
  while (anchor >= p.level_ends[level]) ++level;
  return level;
}

// Decodes and clips one anchor's box. Returns false if it is too small, or not a number.
template <class W>
ROIOPS_INLINE bool make_proposal(const Propose& p, int64_t image, int64_t anchor, Box<W>& box) {
  const Delta<W> delta = static_cast<const Delta<W>*>(p.deltas)[image * p.count + anchor];
  const Box<W> raw = decode(delta, static_cast<const Box<W>*>(p.anchors)[anchor], {1, 1, 1, 1});
  const W* size = static_cast<const W*>(p.image_sizes) + 2 * image;
  // In this order of arguments, NaN passes through.
  box = {lesser(greater(raw.x1, W(0)), size[1]), lesser(greater(raw.y1, W(0)), size[0]),
         lesser(greater(raw.x2, W(0)), size[1]), lesser(greater(raw.y2, W(0)), size[0])};
  return box.x2 - box.x1 >= W(p.min_size) && box.y2 - box.y1 >= W(p.min_size);
}

namespace cpu {
void propose(const Propose& p, int threads);
}  // namespace cpu

namespace cuda {
void propose(const Propose& p, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
