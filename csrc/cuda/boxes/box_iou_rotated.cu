// A rotated IoU takes hundreds of instructions, and a test of two boxes' upright bounds a handful. So in
// box_iou_rotated_forward_tiles a block prepares each box of its tile once, and tests the bounds of every
// pair. Each warp then distributes the pairs that pass among its lanes, so that all lanes work however few
// boxes overlap. box_iou_rotated_forward_pairs gives each pair a thread, for paired boxes, small images and
// tiny calls.
#include "common/boxes/box_iou_rotated.h"
#include "cuda/boxes/box_pairs.cuh"

namespace roiops::cuda {
namespace {

// This is false only for boxes that are apart at any angles, which saves their sines and cosines.
template <class W>
__device__ __forceinline__ bool within_reach(const RotatedBox<W>& a, const RotatedBox<W>& b) {
  const W reach = (a.width + a.height) + (b.width + b.height);
  return fmax(fabs(a.x - b.x), fabs(a.y - b.y)) <= W(0.51) * reach;
}

// A thread takes each pair, where a tile would have little to share. Unless the boxes are paired, there are
// fewer than 2^31 pairs.
template <class W>
__global__ void __launch_bounds__(kPairThreads)
    box_iou_rotated_forward_pairs(const __grid_constant__ RotatedIou p, const Divisor rows,
                                  const Divisor columns) {
  const int64_t pair = flat_thread();
  if (pair >= p.images * p.rows * p.columns) return;
  int64_t row = pair, column = pair;  // counted through all images
  if (!p.is_paired()) {
    uint32_t place = static_cast<uint32_t>(pair);
    column = columns.divmod(place);
    column += rows.quotient(place) * columns.value;
    row = place;
  }
  const RotatedBox<W> a = static_cast<const RotatedBox<W>*>(p.first)[row];
  const RotatedBox<W> b = static_cast<const RotatedBox<W>*>(p.second)[column];
  static_cast<W*>(p.out)[pair] =
      within_reach(a, b) ? overlap(prepare_rotated(a), prepare_rotated(b), p.over) : 0;
}

template <class W>
struct Shared {
  AlignedBox<W> around_first[kPairThreads];
  PreparedBox<W> boxes[2 * kPairThreads];  // the rows, and then the columns
  PairBalancer balancer;
};

template <class W>
__global__ void __launch_bounds__(kPairThreads)
    box_iou_rotated_forward_tiles(const __grid_constant__ RotatedIou p, const Tiling tiling) {
  ROIOPS_SHARED(Shared<W>, shared);
  const Tile tile(p, tiling);
  const auto* first = static_cast<const RotatedBox<W>*>(p.first) + tile.image * p.rows + tile.top;
  const auto* second = static_cast<const RotatedBox<W>*>(p.second) + tile.image * p.columns + tile.left;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < tile.rows + tile.columns; i += kPairThreads) {
    const PreparedBox<W> box = prepare_rotated(*(i < tile.rows ? first + i : second + (i - tile.rows)));
    shared.boxes[i] = box;
    if (i < tile.rows) shared.around_first[i].box = bounds(box);
  }
  __syncthreads();
  const PreparedBox<W>* columns = shared.boxes + tile.rows;
  const unsigned row = threadIdx.x / tile.columns, column = threadIdx.x % tile.columns;
  W* out = static_cast<W*>(p.out) + (tile.image * p.rows + tile.top) * p.columns + tile.left;
  uint32_t near = 0;
  if (row < lesser(tile.rows, tile.rows_at_once)) {
    W* zero = out + row * p.columns + column;
    const int64_t step = in_register(tile.rows_at_once * p.columns);
    in_runs(ceil_div(tile.rows - row, tile.rows_at_once),
            [&](int, auto count) { each<decltype(count)::value>([&](int) { *zero = 0, zero += step; }); });
    near = overlap_mask(bounds(columns[column]), shared.around_first, row, tile.rows_at_once, tile.rows);
  }
  // The balancer's barrier puts these stores after the warp's zeros.
  const auto store = [&](bool has, Pair pair, uint32_t) {
    if (!has) return;
    out[pair.row() * p.columns + pair.column()] =
        overlap(shared.boxes[pair.row()], columns[pair.column()], p.over);
  };
  shared.balancer.distribute(near, {row * Pair::kNextRow + column}, tile.rows_at_once * Pair::kNextRow,
                             store);
}

// Gives each thread as many pairs as leave enough blocks, up to the 32 that it has bits for. A squarer tile
// has fewer boxes to prepare.
Tiling tiling_for(const RotatedIou& p, int64_t enough) {
  const int columns = p.columns > kPairThreads && p.rows > 32
                          ? kPairThreads / 2
                          : static_cast<int>(lesser<int64_t>(p.columns, kPairThreads));
  for (int pairs = 32;; pairs /= 2) {
    const Tiling tiling = Tiling::of(p, lesser(pairs * (kPairThreads / columns), kPairThreads), columns);
    if (pairs == 1 || 2 * tiling.blocks >= enough) return tiling;
  }
}

}  // namespace

void box_iou_rotated(const RotatedIou& p, const Queue& queue) {
  const int64_t enough = enough_blocks(), pairs = p.images * p.rows * p.columns,
                blocks = ceil_div<int64_t>(pairs, kPairThreads);
  with_work_type(p.dtype, [&](auto zero) {
    using W = decltype(zero);
    if (p.is_paired() || (little_to_share(p, blocks, enough) && pairs <= INT32_MAX)) {
      return launch(box_iou_rotated_forward_pairs<W>, blocks, kPairThreads, queue, p, Divisor::of(p.rows),
                    Divisor::of(p.columns));
    }
    const Tiling tiling = tiling_for(p, enough);
    launch(box_iou_rotated_forward_tiles<W>, tiling.blocks, kPairThreads, queue, p, tiling);
  });
}

}  // namespace roiops::cuda
