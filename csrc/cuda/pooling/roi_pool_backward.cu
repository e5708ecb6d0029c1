// The gradient of RoI max pooling. A block owns a tile of 640 cells of eight channels in shared memory. That
// is as large as still lets four blocks share 96 KB, so that most bins are read by one block alone. Lanes
// take the bins of a patch, which are adjacent in the pooled gradient. They add with shared atomics, or in
// the order of the lanes if the call must be deterministic.
#include "common/pooling/roi_pool.h"
#include "cuda/pooling/pooling_tiles.cuh"

namespace roiops::cuda {
namespace {

// A thread takes each pooled value, for calls with too few channels, bins or RoIs to occupy a tile's warps.
template <class T, class Entry>
__global__ void __launch_bounds__(kElementThreads)
    roi_pool_backward_atomic(const __grid_constant__ Pooling p, const Entry* argmax,
                             const Elements elements) {
  using W = Work<T>;
  if (flat_thread() >= elements.count) return;
  const Element element = elements.at<Upright<W>>(flat_thread());
  const ArgmaxRun run = argmax_run(element.roi, element.channel, p.channels, p.bins_y * p.bins_x);
  const T grad = load(static_cast<const T*>(p.pooled) + flat_thread());
  const uint32_t winner = load_number(cell_at(argmax + run.first, element.bin(p), run.step * sizeof(Entry)));
  const Roi<W> roi = checked_roi<Upright<W>>(p, element.roi);
  const Level& level = p.levels[roi.level];
  const uint32_t cell = winner - level.first_cell;  // kNoCell is past the last
  if (cell >= static_cast<uint32_t>(level.height) * level.width) return;
  atomicAdd(cell_at(plane_of<W>(level, roi.image, element.channel), cell, cell_bytes_of<W>(level)),
            widen(grad));
}

constexpr int kChannels = 8, kPatchRows = kWarp / kPatchSide, kThreads = kChannels * kWarp;
constexpr int kCells = 640;

// With the padding, 8 channels of 4 cells lie in 32 banks.
constexpr int kPlane = kCells + 4;

template <class W>
struct RoiPoolBins : Upright<W> {
  __device__ __forceinline__ static Window reach(const Pooling& p, const Roi<W>& roi, Window bins) {
    const Level& level = p.levels[roi.level];
    return {pool_axis(roi.box.y1, roi.box.y2, p.bins_y, level.height).cells(bins.y),
            pool_axis(roi.box.x1, roi.box.x2, p.bins_x, level.width).cells(bins.x)};
  }
};

struct alignas(16) RoiTilePair {
  int64_t roi_start;  // in the pooled gradient and in the argmax
  uint32_t first_bin;
  uint16_t rows, columns;
};

template <class W>
struct Shared {
  alignas(16) W sums[kChannels][kPlane];
  Tile tile;
  PairList<RoiTilePair> list;
};

// Adds in the order of the lanes. To find which lanes share a cell, it lends the cell itself to an atomic.
// The whole warp must call it, and no other warp may touch these cells.
template <class W>
__device__ __forceinline__ void add_by_lane(W* cell, bool adds, W value) {
  using Bits = std::conditional_t<sizeof(W) == 8, unsigned long long, unsigned>;
  const int lane = threadIdx.x % kWarp;
  const W sum = *cell;
  __syncwarp();
  if (adds) atomicExch(reinterpret_cast<Bits*>(cell), Bits{0});
  __syncwarp();
  if (adds) atomicOr(reinterpret_cast<Bits*>(cell), Bits{1} << lane);
  __syncwarp();
  // Each lane of a cell points to the one below it. Doubling those steps sums the chain in its top lane.
  const uint32_t peers = adds ? static_cast<uint32_t>(bit_cast<Bits>(*cell)) : 0;
  int below = kWarp - 1 - __clz(peers & ((1u << lane) - 1));
  while (__any_sync(kAllLanes, below >= 0)) {
    const W other = __shfl_sync(kAllLanes, value, below);
    const int next = __shfl_sync(kAllLanes, below, below);
    if (below >= 0) value += other, below = next;
  }
  __syncwarp();
  if (peers >> lane == 1) *cell = sum + value;
  __syncwarp();
}

// One channel of a tile, and of the input.
template <class T, class Entry>
struct Channel {
  Work<T>* sums;
  const T* grad;
  const Entry* winners;
  uint32_t winner_bytes;  // from bin to bin
  uint32_t first_cell, span, columns, pitch;
  Divisor width;

  __device__ __forceinline__ Channel(const Pooling& p, const Tiling& tiling, const Tile& tile,
                                     const Entry* argmax, int c, Work<T>* sums)
      : sums(sums) {
    const int channel = lesser(tile.channels.begin + c, tile.channels.end - 1), bins = p.bins_y * p.bins_x;
    const ArgmaxRun run = argmax_run(0, channel, p.channels, bins);
    const Tiling::OfLevel& shape = tiling.levels[tile.level];
    grad = in_register(static_cast<const T*>(p.pooled) + int64_t{channel} * bins);
    winners = in_register(argmax + run.first);
    winner_bytes = in_register<uint32_t>(run.step * sizeof(Entry));
    width = shape.width;
    columns = in_register(tile.cells.x.size()), pitch = shape.columns.value;
    first_cell =
        in_register(p.levels[tile.level].first_cell + tile.cells.y.begin * width.value + tile.cells.x.begin);
    span = in_register((tile.cells.y.size() - 1) * width.value + columns);
  }

  // Whether a cell is in the tile, and where. kNoCell is past the last.
  __device__ __forceinline__ bool find(uint32_t cell, uint32_t& place) const {
    uint32_t row = cell - first_cell;
    const bool near = row < span;
    const uint32_t column = width.divmod(row);
    place = row * pitch + column;
    return near & (column < columns);
  }
};

// A warp takes a RoI-tile pair, with a lane for each bin in all channels. Neighbouring bins often share a
// winner, and an atomic in shared memory tries again for each lane that it collides with. So neighbours go
// through the channels in different orders.
template <bool kWholeRows, class T, class Entry>
__device__ __forceinline__ void add_in_any_order(const Pooling& p, const Channel<T, Entry>& first,
                                                 const PairList<RoiTilePair>& pairs, int count) {
  constexpr int kPerLoad = 16 / sizeof(Entry);
  const uint32_t row = in_register(threadIdx.x % kWarp / kPatchSide),
                 column = in_register(threadIdx.x % kPatchSide);
  const uint32_t order = in_register((column + row * 3) % kChannels),
                 channel_bytes = in_register<uint32_t>(p.bins_y * p.bins_x * sizeof(T));
#pragma unroll 1
  for (int v = threadIdx.x / kWarp; v < count; v += kThreads / kWarp) {
    const RoiTilePair pair = pairs[v];
    if (row >= pair.rows || column >= pair.columns) continue;
    const uint32_t bin = pair.first_bin + row * p.bins_x + column;
    const T* grad = cell_at(first.grad + pair.roi_start, bin, sizeof(T));
    const auto* winners = reinterpret_cast<const Pack<Entry, kPerLoad>*>(
        cell_at(first.winners + pair.roi_start, bin, first.winner_bytes));
    Pack<Entry, kPerLoad> packs[kChannels / kPerLoad];
    T values[kChannels];
    uint32_t cells[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) values[c] = load(cell_at(grad, c, channel_bytes));
#pragma unroll
    for (int i = 0; i < kChannels / kPerLoad; ++i) packs[i] = load(winners + i);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) cells[c] = packs[c / kPerLoad].at[c % kPerLoad];
#pragma unroll
    for (int bit = 1; bit < kChannels; bit *= 2) {  // entry c becomes channel c ^ order
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (c & bit) continue;
        swap_if(order & bit, values[c], values[c | bit]);
        swap_if(order & bit, cells[c], cells[c | bit]);
      }
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      uint32_t place = cells[c] - first.first_cell;
      const bool found = kWholeRows ? place < first.span : first.find(cells[c], place);
      if (found) atomicAdd(first.sums + (c ^ order) * kPlane + place, widen(values[c]));
    }
  }
}

// A warp takes all RoI-tile pairs for one channel, with a lane for each bin.
template <class T, class Entry>
__device__ __forceinline__ void add_in_fixed_order(const Pooling& p, const Channel<T, Entry>& channel,
                                                   const PairList<RoiTilePair>& pairs, int count) {
  const uint32_t row = threadIdx.x % kWarp / kPatchSide, column = threadIdx.x % kPatchSide,
                 bin = in_register(row * p.bins_x + column);
  in_runs(count, [&](int first, auto run) {
    constexpr int kRun = decltype(run)::value;
    T values[kRun];
    uint32_t cells[kRun];
    bool present[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const RoiTilePair pair = pairs[first + i];
      present[i] = (row < pair.rows) & (column < pair.columns);
      const uint32_t mine = pair.first_bin + (present[i] ? bin : 0);
      values[i] = load(cell_at(channel.grad + pair.roi_start, mine, sizeof(T)));
      cells[i] = load_number(cell_at(channel.winners + pair.roi_start, mine, channel.winner_bytes));
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      uint32_t place;
      const bool adds = channel.find(cells[i], place) & present[i];
      add_by_lane(channel.sums + (adds ? place : 0), adds, widen(values[i]));
    }
  });
}

template <class T, class Entry, bool kOrdered>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 4)
    roi_pool_backward_tiles(const __grid_constant__ Pooling p, const __grid_constant__ Tiling tiling,
                            const Entry* argmax) {
  using W = Work<T>;
  ROIOPS_SHARED(Shared<W>, shared);
  if (!begin_tile<T, Upright<W>>(p, tiling, shared.tile)) return;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  for (uint32_t i = threadIdx.x; i < sizeof shared.sums / 16; i += kThreads)
    reinterpret_cast<Pack<W, 16 / sizeof(W)>*>(shared.sums)[i] = {};
  const Tile& tile = shared.tile;
  const Level& level = p.levels[tile.level];

  const auto describe = [&](int64_t index, const Roi<W>& roi, Window bins, RoiTilePair& pair) {
    pair = {Element{index, 0, 0, 0}.offset(p), static_cast<uint32_t>(bins.y.begin * p.bins_x + bins.x.begin),
            static_cast<uint16_t>(bins.y.size()), static_cast<uint16_t>(bins.x.size())};
    return !tile.cells.within(RoiPoolBins<W>::reach(p, roi, bins)).empty();
  };
  for_each_batch_of_pairs<Upright<W>>(p, tiling, tile, shared.list, describe, [&](int count) {
    const int c = kOrdered ? warp : 0;
    if (c >= tile.channels.size()) return;
    const Channel<T, Entry> channel(p, tiling, tile, argmax, c, shared.sums[c]);
    kOrdered                                 ? add_in_fixed_order(p, channel, shared.list, count)
    : channel.columns == channel.width.value ? add_in_any_order<true>(p, channel, shared.list, count)
                                             : add_in_any_order<false>(p, channel, shared.list, count);
  });
  if (!add_up_parts<W, kThreads, kCells / kWarp>(
          tiling, shared.tile, [&](int i) -> W& { return shared.sums[warp][i * kWarp + lane]; }))
    return;
  if (tile.share.parts > 1) __syncthreads();

  // Lanes run along whichever of channels and columns is contiguous in the gradient.
  const bool channel_last = is_channel_last(level);
  const int c = channel_last ? lane % kChannels : warp, pitch = tiling.levels[tile.level].columns.value;
  if (c >= tile.channels.size()) return;
  T* plane = plane_of<T>(level, tile.image, tile.channels.begin + c);
  const uint32_t cell_bytes = cell_bytes_of<T>(level), width = in_register(level.width),
                 rows = in_register(tile.cells.y.size());
#pragma unroll 1
  for (int x = channel_last ? threadIdx.x / kChannels : lane; x < tile.cells.x.size(); x += kWarp) {
    uint32_t cell = tile.cells.y.begin * width + tile.cells.x.begin + x;
    const W* sum = &shared.sums[c][x];
    in_runs(rows, [&](int, auto run) {
      W values[decltype(run)::value];
#pragma unroll
      for (W& value : values) value = *sum, sum += pitch;
#pragma unroll
      for (W value : values) *cell_at(plane, cell, cell_bytes) = narrow<T>(value), cell += width;
    });
  }
}

// A tile is whole rows of a narrow map, or else 32 columns, in bands of equal height.
std::pair<int, int> tile_shape(const Level& level) {
  const int columns = level.width <= 2 * kWarp ? level.width : kWarp;
  return {ceil_div(level.height, ceil_div(level.height, kCells / columns)), columns};
}

template <class T>
tuning::TileMinimums tile_minimums(const Pooling& p) {
  const bool cached = elements_in(p, p.levels[0]) * sizeof(Work<T>) <=
                      static_cast<size_t>(device_attribute(cudaDevAttrL2CacheSize));
  return cached ? tuning::kRoiPoolTilesInL2 : tuning::kRoiPoolTiles;
}

template <class T, class Entry>
void backward(const Pooling& p, const Entry* argmax, const Queue& queue) {
  if (queue.ordered || in_blocks(tiles_are_faster<T>(p, tile_minimums<T>(p)))) {
    const bool any_order =
        !queue.ordered && p.channels % kChannels == 0 && reinterpret_cast<uintptr_t>(argmax) % 16 == 0;
    const TileDesign design{kThreads, kChannels, kChannels * kCells,
                            any_order ? tuning::kRoiPoolMinPairs : tuning::kOrderedRoiPoolMinPairs,
                            Patches::of(p, kPatchRows)};
    return backward_by_tiles(
        any_order ? roi_pool_backward_tiles<T, Entry, false> : roi_pool_backward_tiles<T, Entry, true>, p,
        RoiPoolBins<Work<T>>{}, design, tile_shape, queue, argmax);
  }
  backward_with_atomics<T>(p, queue, [&](const Pooling& sums) {
    const Elements elements = Elements::of(p);
    launch(roi_pool_backward_atomic<T, Entry>, elements.blocks(), kElementThreads, queue.stream, sums, argmax,
           elements);
  });
}

}  // namespace

void roi_pool_backward(const Pooling& p, Argmax argmax, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    argmax.narrow ? backward<T>(p, static_cast<const uint16_t*>(argmax.data), queue)
                  : backward<T>(p, static_cast<const uint32_t*>(argmax.data), queue);
  });
}

}  // namespace roiops::cuda
