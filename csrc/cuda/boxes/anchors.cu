#include "common/boxes/anchors.h"
#include "cuda/launch.cuh"

namespace roiops::cuda {
namespace {

constexpr int kThreads = 256;

// A thread writes each anchor, with one 16-byte store.
__global__ void __launch_bounds__(kThreads) grid_anchors_forward(const AnchorGrid p) {
  const int64_t index = flat_thread(), cell = index / p.base_count;
  if (cell >= p.rows * p.columns) return;
  const Box<float> box = anchor_at(p, cell / p.columns, cell % p.columns, index % p.base_count);
  reinterpret_cast<Pack<float, 4>*>(p.out)[index] = {{box.x1, box.y1, box.x2, box.y2}};
}

}  // namespace

void grid_anchors(const AnchorGrid& p, Stream stream) {
  launch(grid_anchors_forward, ceil_div<int64_t>(p.rows * p.columns * p.base_count, kThreads), kThreads,
         stream, p);
}

}  // namespace roiops::cuda
