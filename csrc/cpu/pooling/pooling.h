// Both passes of any pooling op, given its table of vector kernels.
#pragma once

#include "cpu/instruction_sets.h"
#include "cpu/pooling/pooling_tasks.h"

namespace roiops::cpu {

// Whether a RoI has enough work, at about so many reads for each pooled value, to repay its share of a plan.
inline bool repays_plan(const Pooling& p, double reads) {
  return p.channels > 1 && reads * p.channels * p.bins_y * p.bins_x > 64;
}

// The number of samples in a bin of RoIAlign. For adaptive sampling it is a guess.
inline int usual_samples(int ratio) { return ratio > 0 ? ratio * ratio : 8; }

// Throws unless each RoI's image index is a whole number within the batch.
void check_image_indices(const Pooling& p);

// Gives dense levels of so many channels their canonical strides. A tensor may report any stride for a
// dimension of size 1.
Pooling with_plain_strides(Pooling p, int64_t channels);

// Fills levels of plain strides with zeros.
void clear_levels(const Pooling& p, int element_bytes, int threads);

void pool_forward(const Pooling& p, const PoolingKernels& op, const void* options, bool planned, int threads);

// The levels are contiguous or channel-last, and every cell of them is written. Each cell sums its RoIs in
// order and in the working precision, whatever the plan and the threads are.
void pool_backward(const Pooling& p, const PoolingKernels& op, const void* options, bool planned,
                   int threads);

}  // namespace roiops::cpu
