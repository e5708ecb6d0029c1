// What greedy NMS is given, and the order in which it visits boxes.
#pragma once

#include "common/boxes.h"

namespace roiops {

struct Nms {
  DType box_dtype, score_dtype;
  const void *boxes, *scores;
  const int64_t* classes;  // null when all boxes compete
  int64_t count;
  double iou_threshold;
  int64_t max_output;  // at most `count`
  int64_t* keep;       // [max_output]
};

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

}  // namespace roiops
