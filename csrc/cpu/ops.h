// The CPU entry points. Each uses at most `threads` threads.
#pragma once

#include "common/anchors.h"
#include "common/match_boxes.h"
#include "common/nms.h"
#include "common/propose.h"
#include "common/roi_align.h"
#include "common/roi_pool.h"

namespace roiops::cpu {

// Backward passes add to levels that are dense, zero and, like the gradient, in the working precision.
void roi_pool_forward(const Pooling& p, Argmax argmax, int threads);
void roi_pool_backward(const Pooling& p, Argmax argmax, int threads);
void roi_align_forward(const Pooling& p, Sampling sampling, int threads);
void roi_align_backward(const Pooling& p, Sampling sampling, int threads);

void nms(const Nms& p, int threads);
void propose(const Propose& p, int threads);
void match_boxes(const MatchBoxes& p, int threads);

void grid_anchors(const AnchorGrid& p, int threads);
void box_iou(const BoxIou& p, int threads);
void encode_boxes(const BoxCoding& p, int threads);
void decode_boxes(const BoxCoding& p, int threads);

}  // namespace roiops::cpu
