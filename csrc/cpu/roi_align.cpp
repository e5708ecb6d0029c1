#include "common/roi_align.h"

#include "common/roi_align.h"
#include "cpu/pooling.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(PoolingKernels, kRoiAlign, roi_align_kernels)

namespace {

// In a bin. For adaptive sampling it is a guess.
int samples(Sampling sampling) { return sampling.ratio > 0 ? sampling.ratio * sampling.ratio : 8; }

}  // namespace

void roi_align_forward(const Pooling& p, Sampling sampling, int threads) {
  pool_forward(p, roi_align_kernels(), &sampling, repays_plan(p, samples(sampling)), threads);
}

void roi_align_backward(const Pooling& p, Sampling sampling, int threads) {
  pool_backward(p, roi_align_kernels(), &sampling, repays_plan(p, samples(sampling)), threads);
}

}  // namespace roiops::cpu
