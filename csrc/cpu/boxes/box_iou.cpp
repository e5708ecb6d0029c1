// Threads split the rows of the IoU matrix. The forward pass has a vector kernel, and the gradient is scalar.
#include "common/boxes/box_iou.h"
#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(BoxIouKernels, kBoxIou, box_iou_kernels)

void box_iou(const BoxIou& p, int threads) {
  parallel_ranges(p.images * p.rows, 2 + p.columns / 4.0, threads, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin / p.rows; image * p.rows < end; ++image) {
      const int64_t top = image * p.rows;
      box_iou_kernels().rows(p.of_image(image), greater<int64_t>(begin - top, 0), lesser(end - top, p.rows));
    }
  });
}

void box_iou_backward(const BoxIouGradient& p, int threads) {
  with_work_type(p.dtype, [&](auto zero) {
    using W = decltype(zero);
    parallel_ranges(p.images * p.rows, 10 + 3.0 * p.columns, threads, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) static_cast<Box<W>*>(p.out)[row] = iou_gradient<W>(p, row);
    });
  });
}

}  // namespace roiops::cpu
