// The entry points of roi_pool. pooling.cpp plans the call, and simd/roi_pool.cpp computes the bins.
#include "common/pooling/roi_pool.h"

#include "cpu/pooling/pooling.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(PoolingKernels, kRoiPool, roi_pool_kernels)

void roi_pool_forward(const Pooling& p, Argmax argmax, int threads) {
  pool_forward(p, roi_pool_kernels(), &argmax, repays_plan(p, 16), threads);
}

void roi_pool_backward(const Pooling& p, Argmax argmax, int threads) {
  // With a few channels, scattering each gradient to its argmax is faster than the vector kernel.
  pool_backward(p, roi_pool_kernels(), &argmax, p.channels > 4 && repays_plan(p, 2), threads);
}

}  // namespace roiops::cpu
