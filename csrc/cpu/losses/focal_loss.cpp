// Threads split the logits, without regard to rows.
#include "common/losses/focal_loss.h"

#include <stdexcept>
#include <string>

#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(FocalKernels, kFocal, focal_kernels)

void sigmoid_focal_loss(const FocalLoss& p, int threads) {
  for (int64_t row = 0; p.weights && row < p.rows; ++row) {
    if (p.has_weight(p.labels[row])) continue;
    throw std::out_of_range("target must index the " + std::to_string(p.weight_count) + " weights, got " +
                            std::to_string(p.labels[row]));
  }
  parallel_ranges(p.rows * p.classes, 1.5, threads,
                  [&](int64_t begin, int64_t end) { focal_kernels().elements(p, begin, end); });
}

}  // namespace roiops::cpu
