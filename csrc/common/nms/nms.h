// The arguments of greedy NMS, and the order in which it considers boxes.
#pragma once

#include "common/boxes/box.h"

namespace roiops {

// Each image is an independent problem, and all have the same number of boxes.
struct Nms {
  DType box_dtype, score_dtype;
  const void *boxes, *scores;  // [images, count, 4], or 5 if rotated, and [images, count]
  const int64_t* classes;      // [images, count], or null when all boxes compete
  int64_t images, count;       // neither is 0
  double iou_threshold;
  double score_threshold;  // NaN for none
  int64_t max_output;      // not 0
  int64_t* keep;           // [images, max_output]. Entries past the kept ones are left alone.
  int64_t* kept;           // [images]
};

ROIOPS_INLINE bool has_score_threshold(const Nms& p) { return p.score_threshold == p.score_threshold; }

ROIOPS_INLINE bool scores_above_threshold(const Nms& p, int64_t index) {
  return p.score_dtype == DType::kFloat64
             ? static_cast<const double*>(p.scores)[index] > p.score_threshold
             : static_cast<const float*>(p.scores)[index] > static_cast<float>(p.score_threshold);
}

template <class S>
using RankKey = std::conditional_t<sizeof(S) == 8, int64_t, int32_t>;

// An integer that rises as the score falls. Both zeros share a key, and every NaN has the last one.
template <class S>
ROIOPS_INLINE RankKey<S> rank_key(S score) {
  using Key = RankKey<S>;
  const Key last = static_cast<Key>(~std::make_unsigned_t<Key>{0} >> 1);
  const Key bits = bit_cast<Key>(score), magnitude = bits & last;
  return score != score ? last : bits < 0 ? magnitude : -magnitude;
}

namespace cpu {
void nms(const Nms& p, int threads);
void nms_rotated(const Nms& p, int threads);
}  // namespace cpu

namespace cuda {
void nms(const Nms& p, const Queue& queue);
void nms_rotated(const Nms& p, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
