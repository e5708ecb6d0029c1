// match_boxes labels each box with the ground-truth box that it overlaps most.
#pragma once

#include "common/boxes/box.h"

namespace roiops {

constexpr int kBackground = -1, kIgnored = -2;

struct MatchBoxes {
  DType dtype;
  const void *boxes, *truth;
  int64_t count, truth_count;  // neither is 0
  double low, high;
  // Holds each ground-truth box's best IoU, and starts as zeros. It is null unless the boxes that reach that
  // IoU are to be matched too.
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

struct MatchBoxesKernels {
  // Raises `best`, which has an entry for each ground-truth box, to its IoUs with the boxes from `begin` to
  // `end`.
  void (*best_of_each_truth)(const MatchBoxes& p, int64_t begin, int64_t end, void* best);
  void (*match_boxes)(const MatchBoxes& p, int64_t begin, int64_t end);
};
}  // namespace cpu

namespace cuda {
void match_boxes(const MatchBoxes& p, Stream stream);
}  // namespace cuda

}  // namespace roiops
