// The arguments of Soft-NMS, and how a selected box lowers the scores of those that it overlaps.
#pragma once

#include "common/exponential.h"
#include "common/nms/nms.h"

namespace roiops {

struct SoftNms {
  DType dtype;
  const void *boxes, *scores;  // [count, 4] and [count]
  const int64_t* classes;      // [count], or null when all boxes compete
  int64_t count, max_output;   // neither is 0
  bool gaussian;
  double iou_threshold, sigma, score_threshold;
  int64_t* keep;  // [max_output], as is the next. Entries past the kept ones are left alone.
  void* new_scores;
  int64_t* kept;
};

template <class W>
struct Decay {
  bool gaussian;
  W iou_threshold, sigma, score_threshold;

  static ROIOPS_INLINE Decay of(const SoftNms& p) {
    return {p.gaussian, W(p.gaussian ? 0 : p.iou_threshold), W(p.sigma), W(p.score_threshold)};
  }

  // The factor is exactly 1 for an IoU of up to `iou_threshold`.
  template <class Bits = std::make_unsigned_t<RankKey<W>>, class V>
  ROIOPS_INLINE V factor(V overlap) const {
    if (gaussian) return exp_of_negative<W, Bits>(-(overlap * overlap) / sigma);
    return W(1) - (overlap > iou_threshold ? overlap : V{});
  }

  // Decay raises a negative score, which matters only if the threshold lets such scores be taken.
  ROIOPS_INLINE bool scores_may_rise() const { return score_threshold < 0; }
  ROIOPS_INLINE bool may_be_taken(W score) const {
    return score > score_threshold || (scores_may_rise() && score == score);
  }
};

namespace cpu {
void soft_nms(const SoftNms& p, int threads);
}  // namespace cpu

namespace cuda {
void soft_nms(const SoftNms& p, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
