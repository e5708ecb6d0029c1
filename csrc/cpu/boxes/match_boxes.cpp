// Threads split the boxes. With `keep_best`, a first pass finds each ground-truth box's best IoU, and the
// second computes the IoUs again, which costs less than storing them.
#include <mutex>
#include <vector>

#include "common/boxes/match_boxes.h"
#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(MatchBoxesKernels, kMatchBoxes, match_boxes_kernels)

namespace {

template <class W>
void match(MatchBoxes p, int threads) {
  std::vector<Box<W>> truth(p.truth_count);
  for (int64_t i = 0; i < p.truth_count; ++i)
    truth[i] = proper_or_point(static_cast<const Box<W>*>(p.truth)[i]);
  p.truth = truth.data();
  const double cost = 3 + p.truth_count / 4.0;
  if (W* best = static_cast<W*>(p.truth_best)) {
    std::mutex merging;
    parallel_ranges(p.count, cost, threads, [&](int64_t begin, int64_t end) {
      std::vector<W> found(p.truth_count);
      match_boxes_kernels().best_of_each_truth(p, begin, end, found.data());
      const std::lock_guard<std::mutex> lock(merging);
      for (int64_t i = 0; i < p.truth_count; ++i) best[i] = greater(best[i], found[i]);
    });
  }
  parallel_ranges(p.count, cost, threads,
                  [&](int64_t begin, int64_t end) { match_boxes_kernels().match_boxes(p, begin, end); });
}

}  // namespace

void match_boxes(const MatchBoxes& p, int threads) {
  with_work_type(p.dtype, [&](auto zero) { match<decltype(zero)>(p, threads); });
}

}  // namespace roiops::cpu
