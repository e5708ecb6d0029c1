// The entry points of roi_align. pooling.cpp plans the call, and simd/roi_align.cpp computes the bins.
#include "common/pooling/roi_align.h"

#include "cpu/pooling/pooling.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(PoolingKernels, kRoiAlign, roi_align_kernels)

void roi_align_forward(const Pooling& p, Sampling sampling, int threads) {
  pool_forward(p, roi_align_kernels(), &sampling, repays_plan(p, usual_samples(sampling.ratio)), threads);
}

void roi_align_backward(const Pooling& p, Sampling sampling, int threads) {
  pool_backward(p, roi_align_kernels(), &sampling, repays_plan(p, usual_samples(sampling.ratio)), threads);
}

}  // namespace roiops::cpu
