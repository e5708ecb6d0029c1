// An overlap takes hundreds of instructions, and a test of two boxes' upright bounds a handful. So a block
// turns each box of its tile once, tests every pair, and works out only those that pass.
#include "common/box_iou_rotated.h"
#include "cuda/box_pairs.cuh"

namespace roiops::cuda {
namespace {

constexpr int kFewPairs = 64;  // An image with no more is not worth a block.

// A thread for each pair, where a tile would have little to share.
template <class W>
__global__ void __launch_bounds__(kPairThreads)
    box_iou_rotated_forward_pairs(const __grid_constant__ RotatedIou p) {
  const int64_t pair = flat_thread();
  if (pair >= p.images * p.rows * p.columns) return;
  int64_t row = pair, column = pair;  // counted through all images
  if (!p.is_paired()) {
    row = pair / p.columns;
    column = pair - row * p.columns + (p.images > 1 ? row / p.rows * p.columns : 0);
  }
  const RotatedBox<W> first = static_cast<const RotatedBox<W>*>(p.first)[row];
  const RotatedBox<W> second = static_cast<const RotatedBox<W>*>(p.second)[column];
  const TurnedBox<W> a = turned(first), b = turned(second);
  static_cast<W*>(p.out)[pair] = may_overlap(bounds(a), bounds(b)) ? overlap(a, b, p.over) : 0;
}

template <class W>
struct Shared {
  AlignedBox<W> around_first[kPairThreads];
  TurnedBox<W> boxes[2 * kPairThreads];  // the rows, and then the columns
  Dealer dealer;
};

template <class W>
__global__ void __launch_bounds__(kPairThreads)
    box_iou_rotated_forward_tiles(const __grid_constant__ RotatedIou p, const TileShape shape) {
  ROIOPS_SHARED(Shared<W>, shared);
  const Tile tile(p, shape);
  const auto* first = static_cast<const RotatedBox<W>*>(p.first) + tile.image * p.rows + tile.top;
  const auto* second = static_cast<const RotatedBox<W>*>(p.second) + tile.image * p.columns + tile.left;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < tile.rows + tile.columns; i += kPairThreads) {
    const TurnedBox<W> box = turned(*(i < tile.rows ? first + i : second + (i - tile.rows)));
    shared.boxes[i] = box;
    if (i < tile.rows) shared.around_first[i].box = bounds(box);
  }
  __syncthreads();
  const TurnedBox<W>* columns = shared.boxes + tile.rows;
  const unsigned row = threadIdx.x / tile.columns, column = threadIdx.x % tile.columns;
  W* out = static_cast<W*>(p.out) + (tile.image * p.rows + tile.top) * p.columns + tile.left;
  uint32_t near = 0;
  if (row < tile.rows_at_once) {
    W* zero = out + row * p.columns + column;
#pragma unroll 4
    for (unsigned r = row; r < tile.rows; r += tile.rows_at_once, zero += tile.rows_at_once * p.columns) {
      *zero = 0;
    }
    near = near_ones(bounds(columns[column]), shared.around_first, row, tile.rows_at_once, tile.rows);
  }
  // The dealer's barrier puts these stores after the warp's zeros.
  const auto store = [&](bool has, Pair pair, uint32_t) {
    if (!has) return;
    out[pair.row() * p.columns + pair.column()] =
        overlap(shared.boxes[pair.row()], columns[pair.column()], p.over);
  };
  shared.dealer.deal(near, {row * Pair::kNextRow + column}, tile.rows_at_once * Pair::kNextRow, store);
}

// As many pairs for each thread as leave enough blocks, up to the 32 that it has bits for.
TileShape shape_for(const RotatedIou& p, int64_t enough) {
  const int columns = p.columns <= kPairThreads ? static_cast<int>(p.columns) : kPairThreads / 2;
  for (int pairs = 32;; pairs /= 2) {
    const TileShape shape{lesser(pairs * (kPairThreads / columns), kPairThreads), columns};
    if (pairs == 1 || 2 * shape.blocks(p) >= enough) return shape;
  }
}

}  // namespace

void box_iou_rotated(const RotatedIou& p, const Queue& queue) {
  const int64_t enough = enough_blocks(),
                blocks = ceil_div<int64_t>(p.images * p.rows * p.columns, kPairThreads);
  with_work_type(p.dtype, [&](auto zero) {
    using W = decltype(zero);
    if (p.rows * p.columns <= kFewPairs || 4 * blocks <= enough) {
      return launch(box_iou_rotated_forward_pairs<W>, blocks, kPairThreads, queue, p);
    }
    const TileShape shape = shape_for(p, enough);
    launch(box_iou_rotated_forward_tiles<W>, shape.blocks(p), kPairThreads, queue, p, shape);
  });
}

}  // namespace roiops::cuda
