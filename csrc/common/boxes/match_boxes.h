// Labelling boxes by the true box that they overlap most.
#pragma once

#include "common/boxes/boxes.h"

namespace roiops {

constexpr int kBackground = -1, kIgnored = -2;

struct MatchBoxes {
  DType dtype;
  const void *boxes, *truth;
  int64_t count, truth_count;  // neither is 0
  double low, high;
  // Each true box's best IoU, zero to begin with. Null unless the boxes that reach it are to be matched too.
  void* truth_best;
  int64_t* out;
  void* overlaps;  // each box's best IoU; null if it is not wanted
};

template <class W>
ROIOPS_INLINE int64_t match_of(const MatchBoxes& p, int64_t index, W overlap, bool best_of_a_truth) {
  return best_of_a_truth || overlap >= W(p.high) ? index : overlap < W(p.low) ? kBackground : kIgnored;
}

namespace cpu {
void match_boxes(const MatchBoxes& p, int threads);
}  // namespace cpu

namespace cuda {
void match_boxes(const MatchBoxes& p, Stream stream);
}  // namespace cuda

}  // namespace roiops
