// The two halves of NMS, for ops that put something between them.
#pragma once

#include <vector>

#include "common/nms/nms.h"

namespace roiops::cpu {

// The boxes, their classes (or null), and their indices by falling score.
struct Candidates {
  DType dtype;
  const void* boxes;
  const int64_t* classes;
  const std::vector<int32_t>& order;
  bool rotated = false;
};

// Writes the indices of at most `max_output` kept boxes, and returns how many.
int64_t keep_greedily(const Candidates& candidates, double iou_threshold, int64_t max_output, int64_t* keep,
                      int threads);

// Does the same without first trying whether the best few fill the output, for a caller that has seen to
// that.
int64_t keep_among_all(const Candidates& candidates, double iou_threshold, int64_t max_output, int64_t* keep,
                       int threads);

// Sorts `indices` by falling score. Ties keep their order.
std::vector<int32_t> by_falling_score(DType dtype, const void* scores, const std::vector<int32_t>& indices);

}  // namespace roiops::cpu
