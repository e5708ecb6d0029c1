// A tiled backward pass for any linear op, which rotated and position-sensitive pooling use. A block owns
// 16x16 cells, and a thread one cell for 32 channels (or 24 of one bin), in registers. For each RoI the
// thread works out which bins read its cell, and how much, and gathers their gradients. Warps share only the
// list of RoIs, so none waits for another between RoIs. There is no fill and no atomic, so the sums are
// always deterministic.
//
// The op supplies a `RoiTilePair`, which its `describe` fills in, and `for_each_bin`.
#pragma once

#include "cuda/pooling/pooling_tiles.cuh"
#include "cuda/unrolled.cuh"

namespace roiops::cuda {

// A warp has 4x8 cells, which is near square and still a whole sector of each row.
constexpr int kGatherRows = 16, kGatherColumns = 16, kWarpRows = 4, kWarpColumns = kWarp / kWarpRows;
constexpr int kGatherThreads = kGatherRows * kGatherColumns, kShortRun = 8;

// Position-sensitive ops have few channels for each bin.
template <class Op>
constexpr int kGatherChannels = Op::kPositionSensitive ? 24 : 32;

// A fourth block on a multiprocessor would leave 64 registers, with which ps_roi_align spills.
template <class T>
constexpr int kGatherBlocks = sizeof(T) == 8 ? 1 : 3;

template <class Op>
struct GatherPair {
  alignas(16) Window cells;  // that it may reach
  const void* first;         // element of the pooled gradient, in the channel block
  typename Op::RoiTilePair own;
};

template <class Op>
struct GatherShared {
  Tile tile;
  PairList<GatherPair<Op>> list;
};

__device__ __forceinline__ bool meets(Window cells, int top, int left, int rows, int columns) {
  return (top + rows > cells.y.begin) & (top < cells.y.end) & (left + columns > cells.x.begin) &
         (left < cells.x.end);
}

template <class T, class W, int kChannelsPerBlock>
__device__ __forceinline__ void add_bin(const T* grad, uint32_t channel_bytes, int channels, W weight,
                                        W (&sums)[kChannelsPerBlock]) {
  constexpr int kRun = 2 * kShortRun;
  if (kChannelsPerBlock % kRun == 0 && channels == kChannelsPerBlock) {
    each<kChannelsPerBlock / kRun>([&](int run) {
      T values[kRun];
      each<kRun>([&](int c) { values[c] = load(cell_at(grad, run * kRun + c, channel_bytes)); });
      each<kRun>([&](int c) { sums[run * kRun + c] = fma(weight, widen(values[c]), sums[run * kRun + c]); });
    });
    return;
  }
  each<kChannelsPerBlock / kShortRun>([&](int run) {
    const int first = run * kShortRun, left = in_register(channels) - first;
    if (left <= 0) return;
    T values[kShortRun];
    if (left >= kShortRun) {
      each<kShortRun>([&](int c) { values[c] = load(cell_at(grad, first + c, channel_bytes)); });
    } else {
      each<kShortRun>(
          [&](int c) { values[c] = load(cell_at(grad, first + lesser(c, left - 1), channel_bytes)); });
    }
    each<kShortRun>([&](int c) { sums[first + c] = fma(weight, widen(values[c]), sums[first + c]); });
  });
}

// Adds what one RoI gives a cell.
template <class T, class Op, class W, int kChannelsPerBlock>
__device__ __forceinline__ void gather(const Pooling& p, const Op& op, const GatherPair<Op>& pair, int y,
                                       int x, const Span& channels, W (&sums)[kChannelsPerBlock]) {
  if (!meets(pair.cells, y, x, 1, 1)) return;
  op.for_each_bin(p, pair.own, y, x, [&](uint32_t bin, W weight) {
    add_bin(cell_at(static_cast<const T*>(pair.first), bin, sizeof(T)),
            in_register<uint32_t>(p.bins_y * p.bins_x * sizeof(T)), channels.size(), weight, sums);
  });
}

template <class T, class W, int kChannelsPerBlock>
__device__ __forceinline__ void write_cell(T* to, int64_t step, int channels,
                                           const W (&sums)[kChannelsPerBlock]) {
  constexpr int kPack = 16 / sizeof(T);
  if (step == 1 && channels == kChannelsPerBlock && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
    each<kChannelsPerBlock / kPack>([&](int i) {
      Pack<T, kPack> pack;
      each<kPack>([&](int c) { pack.at[c] = narrow<T>(sums[i * kPack + c]); });
      reinterpret_cast<float4*>(to)[i] = bit_cast<float4>(pack);
    });
    return;
  }
  each<kChannelsPerBlock / kShortRun>([&](int run) {
    const int first = run * kShortRun;
    if (first >= channels) return;
    each<kShortRun>([&](int c) {
      if (first + c < channels) *to = narrow<T>(sums[first + c]);
      to += step;
    });
  });
}

template <class T, class Op>
__global__ void __launch_bounds__(kGatherThreads, kGatherBlocks<T>)
    pooling_backward_gather(const __grid_constant__ Pooling p, const __grid_constant__ Tiling tiling,
                            const Op op) {
  using W = Work<T>;
  using RoiTilePair = GatherPair<Op>;
  ROIOPS_SHARED(GatherShared<Op>, shared);
  if (!begin_tile<T, Op>(p, tiling, shared.tile)) return;
  const Tile& tile = shared.tile;
  const auto own_cell = [&](int& y, int& x) {
    const uint32_t thread = reread_thread_index(), lane = thread % kWarp, warp = thread / kWarp;
    constexpr int kAcross = kGatherColumns / kWarpColumns;
    y = tile.cells.y.begin + warp / kAcross * kWarpRows + lane / kWarpColumns;
    x = tile.cells.x.begin + warp % kAcross * kWarpColumns + lane % kWarpColumns;
  };
  W sums[kGatherChannels<Op>] = {};

  const auto describe = [&](int64_t index, const auto& roi, Window bins, RoiTilePair& pair) {
    if constexpr (Op::kPositionSensitive) {
      const int y = tile.bin / p.bins_x, x = tile.bin - y * p.bins_x;
      bins = {{y, y + 1}, {x, x + 1}};
    }
    pair.first =
        static_cast<const T*>(p.pooled) + Element{index, tile.channels.begin, 0, 0}.offset(p) + tile.bin;
    const Window cells = op.describe(p, roi, bins, pair.own).within(tile.cells);
    pair.cells = cells;
    return !cells.empty();
  };
  for_each_batch_of_pairs<Op>(p, tiling, tile, shared.list, describe, [&](int count) {
    int y, x;
    own_cell(y, x);
#pragma unroll 1
    for (; count > 0; count -= kWarp) {
      const int lane = reread_thread_index() % kWarp, top = y - lane / kWarpColumns,
                left = x - lane % kWarpColumns;
      const Window near = shared.list[greater(count - 1 - lane, 0)].cells;
      uint32_t mine =
          __ballot_sync(kAllLanes, (lane < count) & meets(near, top, left, kWarpRows, kWarpColumns));
#pragma unroll 1
      for (; mine; mine &= mine - 1)
        gather<T>(p, op, shared.list[count - __ffs(mine)], y, x, tile.channels, sums);
    }
  });

  if (!add_up_parts<W, kGatherThreads, kGatherChannels<Op>>(tiling, shared.tile,
                                                            [&](int i) -> W& { return sums[i]; }))
    return;

  int y, x;
  own_cell(y, x);
  if (y >= tile.cells.y.end || x >= tile.cells.x.end) return;
  const Level& level = p.levels[tile.level];
  const int64_t cell = y * level.row_stride + x * level.column_stride;
  const int64_t bins = Op::kPositionSensitive ? tiling.bins.value : 1;
  write_cell(plane_of<T>(level, tile.image, tile.channels.begin * bins + tile.bin) + cell,
             level.channel_stride * bins, tile.channels.size(), sums);
}

// Gathers if that is faster or the call must be deterministic, and otherwise adds with atomics.
template <class T, class Op>
void linear_backward(const Pooling& p, Op op, bool gather_is_faster, const Queue& queue) {
  if (!queue.ordered && !in_blocks(gather_is_faster)) return backward_by_elements<T>(p, op, queue);
  const Patches all_bins{p.bins_y, p.bins_x, Divisor::of(1), Divisor::of(1)};
  const TileDesign design{kGatherThreads, kGatherChannels<Op>, kGatherThreads * kGatherChannels<Op>,
                          Op::kPositionSensitive ? tuning::kPsMinPairs : tuning::kRoiAlignMinPairs, all_bins};
  backward_by_tiles(
      pooling_backward_gather<T, Op>, p, op, design,
      [](const Level&) { return std::pair(kGatherRows, kGatherColumns); }, queue, op);
}

}  // namespace roiops::cuda
