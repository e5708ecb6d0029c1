#include "common/pooling/roi_align_rotated.h"

#include "cpu/pooling/pooling.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(PoolingKernels, kRoiAlignRotated, rotated_pooling_kernels)

void roi_align_rotated_forward(const Pooling& p, int ratio, int threads) {
  pool_forward(p, rotated_pooling_kernels(), &ratio, repays_plan(p, usual_samples(ratio)), threads);
}

void roi_align_rotated_backward(const Pooling& p, int ratio, int threads) {
  pool_backward(p, rotated_pooling_kernels(), &ratio, repays_plan(p, usual_samples(ratio)), threads);
}

}  // namespace roiops::cpu
