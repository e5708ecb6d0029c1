// Both passes of any pooling op, given its table of vector kernels.
#pragma once

#include "cpu/instruction_sets.h"
#include "cpu/pooling_tasks.h"

namespace roiops::cpu {

// Whether a RoI has enough work, at about so many reads for each pooled value, to repay its share of a plan.
inline bool repays_plan(const Pooling& p, double reads) {
  return p.channels > 1 && reads * p.channels * p.bins_y * p.bins_x > 64;
}

void pool_forward(const Pooling& p, const PoolingKernels& op, const void* options, bool planned, int threads);

// The levels are contiguous or channel-last, and every cell of them is written. Each cell sums its RoIs in
// order and in the working precision, whatever the plan and the threads are.
void pool_backward(const Pooling& p, const PoolingKernels& op, const void* options, bool planned,
                   int threads);

}  // namespace roiops::cpu
