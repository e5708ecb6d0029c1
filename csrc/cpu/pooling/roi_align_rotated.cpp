// The entry points of roi_align_rotated. pooling.cpp plans the call, and simd/roi_align_rotated.cpp computes
// the bins.
#include "common/pooling/roi_align_rotated.h"

#include "cpu/pooling/pooling.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(PoolingKernels, kRoiAlignRotated, roi_align_rotated_kernels)

void roi_align_rotated_forward(const Pooling& p, int ratio, int threads) {
  pool_forward(p, roi_align_rotated_kernels(), &ratio, repays_plan(p, usual_samples(ratio)), threads);
}

void roi_align_rotated_backward(const Pooling& p, int ratio, int threads) {
  pool_backward(p, roi_align_rotated_kernels(), &ratio, repays_plan(p, usual_samples(ratio)), threads);
}

}  // namespace roiops::cpu
