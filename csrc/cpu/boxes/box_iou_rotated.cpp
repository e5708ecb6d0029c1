// Threads split the matrix of rotated IoUs into tiles. The geometry is in common/boxes/rotated_box.h.
#include "common/boxes/box_iou_rotated.h"
#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(BoxIouRotatedKernels, kBoxIouRotated, box_iou_rotated_kernels)

namespace {

// Shares out rows or columns, in steps of the widest vector. One pair takes about `cost` nanoseconds.
template <class Body>
void in_tiles(const RotatedIou& p, bool by_column, double cost, int threads, Body body) {
  constexpr int64_t kStep = 16;
  const int64_t images = p.is_paired() ? 1 : p.images, rows = p.is_paired() ? p.images : p.rows;
  const int64_t length = by_column ? p.columns : rows, steps = ceil_div(length, kStep);
  const double step_cost = kStep * (10 + cost * (by_column ? rows : p.columns));
  parallel_ranges(images * steps, step_cost, threads, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin / steps; image * steps < end; ++image) {
      const int64_t from = greater<int64_t>(begin - image * steps, 0) * kStep;
      const int64_t to = lesser((end - image * steps) * kStep, length);
      body(by_column ? PairTile{image, 0, rows, from, to} : PairTile{image, from, to, 0, p.columns});
    }
  });
}

}  // namespace

void box_iou_rotated(const RotatedIou& p, int threads) {
  // Each tile prepares all the boxes of the side that is not cut.
  in_tiles(p, p.columns > 4 * p.rows, 0.7, threads,
           [&](const PairTile& tile) { box_iou_rotated_kernels().overlaps(p, tile); });
}

void box_iou_rotated_backward(const RotatedIouGradient& p, int threads) {
  in_tiles(p, false, 1, threads, [&](const PairTile& tile) { box_iou_rotated_kernels().gradients(p, tile); });
}

}  // namespace roiops::cpu
