// A block loads the boxes of one tile of the IoU matrix into shared memory. Each thread keeps to one column,
// so consecutive threads write consecutive elements. The gradient is in box_iou_backward.cu.
#include "common/boxes/box_iou.h"
#include "cuda/boxes/box_pairs.cuh"

namespace roiops::cuda {
namespace {

template <class W>
struct Shared {
  AlignedBox<W> first[kPairThreads], second[kPairThreads];
};

template <class W>
__global__ void __launch_bounds__(kPairThreads) box_iou_forward(const BoxIou batch, const Tiling tiling) {
  ROIOPS_SHARED(Shared<W>, shared);
  const Tile tile(batch, tiling);
  const BoxIou p = batch.of_image(tile.image);
  const Box<W>* first = static_cast<const Box<W>*>(p.first) + tile.top;
  const Box<W>* second = static_cast<const Box<W>*>(p.second) + tile.left;
  const unsigned i = threadIdx.x, column = i % tile.columns, step = tile.rows_at_once;
  if (i < tile.rows) shared.first[i].box = proper_or_point(first[i]);
  if (i < tile.columns) shared.second[i].box = proper_or_point(second[i]);
  __syncthreads();
  if (i >= step * tile.columns) return;
  const Box<W> mine = shared.second[column].box;
  W* out = static_cast<W*>(p.out) + (tile.top + i / tile.columns) * p.columns + tile.left + column;
  for (unsigned row = i / tile.columns; row < tile.rows; row += step, out += step * p.columns) {
    const Box<W> other = shared.first[row].box;
    *out = intersection(other, mine) > 0 ? iou(other, mine) : 0;  // most pairs need no division
  }
}

}  // namespace

void box_iou(const BoxIou& p, Stream stream) {
  const int columns = static_cast<int>(clamp<int64_t>(p.columns, 1, kPairThreads));
  const Tiling tiling = Tiling::of(p, lesser(16 * (kPairThreads / columns), kPairThreads), columns);
  launch(p.dtype == DType::kFloat64 ? box_iou_forward<double> : box_iou_forward<float>, tiling.blocks,
         kPairThreads, stream, p, tiling);
}

}  // namespace roiops::cuda
