// The backward pass of any pooling op. A warp spreads one RoI's gradient for 32 channels, a lane each, over
// the map. The two kernels differ in where the sums go: to atomics, or to a tile that the block owns. An op
// supplies the cells that a bin can reach (`reach`) and how a patch of bins spreads over them (`spread`).
#pragma once

#include "cuda/pooling_forward.cuh"

namespace roiops::cuda {

// A patch has one bin for each lane.
constexpr int kPatchRows = 4, kPatchColumns = kWarp / kPatchRows;

template <class W>
struct Patch {
  int64_t roi;
  Span rows, columns;  // of bins
  unsigned wanted;     // a bit for each bin that exists and reaches the window, in row order
  int channel;         // the lane's
  const W* grad;       // the lane's channel, by bin. Only wanted bins are set.
};

// What one warp keeps in shared memory.
template <class W, class Op>
struct WarpShared {
  W grad[kWarp][kWarp + 1];  // by channel and bin
  typename Op::Tables tables;
};

// Adds to cells inside `window`, through add(y, x, value) or add.to_cell(number, value), which ignores
// others, in an order that depends on the input alone. The whole warp must call it. Lanes past the last
// channel never add.
template <class T, class Op, class Add>
__device__ __forceinline__ void spread_roi(const Pooling& p, const Op& op, int64_t index,
                                           const Roi<Work<T>>& roi, int first_channel, Window window,
                                           WarpShared<Work<T>, Op>& shared, Add add) {
  const int lane = threadIdx.x % kWarp, channels = lesser(kWarp, p.channels - first_channel);
  const uint32_t bins = p.bins_y * p.bins_x;
  const T* grad = static_cast<const T*>(p.pooled) + (index * p.channels + first_channel) * bins;
  for (int top = 0; top < p.bins_y; top += kPatchRows) {
    for (int left = 0; left < p.bins_x; left += kPatchColumns) {
      const int y = top + lane / kPatchColumns, x = left + lane % kPatchColumns;
      const bool mine = y < p.bins_y && x < p.bins_x && !op.reach(p, roi, y, x).within(window).empty();
      const unsigned wanted = __ballot_sync(kAllLanes, mine);
      if (!wanted) continue;
      // The gradient is channel-major, so it is read with lanes along bins and turned in shared memory.
      if (mine) {
        // Lanes past the last channel get it again, so that nothing stands between the loads.
        constexpr int kInFlight = 16;
#pragma unroll 1
        for (int first = 0; first < channels; first += kInFlight) {
          T values[kInFlight];
#pragma unroll
          for (int c = 0; c < kInFlight; ++c) {
            values[c] = *cell_at(grad + y * p.bins_x + x, lesser(first + c, channels - 1), bins * sizeof(T));
          }
#pragma unroll
          for (int c = 0; c < kInFlight; ++c) shared.grad[first + c][lane] = widen(values[c]);
        }
      }
      __syncwarp();
      const Patch<Work<T>> patch{index,
                                 {top, lesser(top + kPatchRows, p.bins_y)},
                                 {left, lesser(left + kPatchColumns, p.bins_x)},
                                 wanted,
                                 first_channel + lane,
                                 shared.grad[lane]};
      op.spread(p, roi, patch, window, shared.tables, add);
      __syncwarp();
    }
  }
}

template <class T>
constexpr int kBackwardWarps = sizeof(Work<T>) == 8 ? 2 : 4;  // what 48 KB of shared memory holds
template <class T>
constexpr int kBackwardThreads = kBackwardWarps<T> * kWarp;
constexpr int kBackwardBlocksPerSm = 4;

template <class T, class Op>
struct AtomicShared {
  WarpShared<Work<T>, Op> warps[kBackwardWarps<T>];
};

template <class W>
struct AddAtomically {
  W* plane;
  uint32_t width, cells, cell_bytes;

  __device__ __forceinline__ void operator()(int y, int x, W value) const { to_cell(y * width + x, value); }

  __device__ __forceinline__ void to_cell(uint32_t cell, W value) const {
    if (cell < cells) atomicAdd(const_cast<W*>(cell_at(plane, cell, cell_bytes)), value);
  }
};

// One warp per RoI and 32 channels. The levels are channel-last, so a warp's atomics fall in few cache lines.
template <class T, class Op>
__device__ __forceinline__ void sum_with_atomics(const Pooling& p, const Op& op) {
  using W = Work<T>;
  using Shared = AtomicShared<T, Op>;
  ROIOPS_SHARED(Shared, shared);
  const int64_t task = flat_thread() / kWarp, slabs = ceil_div(p.channels, kWarp), index = task / slabs;
  if (index >= p.roi_count) return;
  const Roi<W> roi = checked_roi<W>(p, index);
  if (!roi.usable()) return;
  const Level& level = p.levels[roi.level];
  const int first_channel = static_cast<int>(task % slabs) * kWarp;
  W* plane = plane_of<W>(level, roi.image, lesser<int>(first_channel + threadIdx.x % kWarp, p.channels - 1));
  const uint32_t width = level.width, cell_bytes = cell_bytes_of<W>(level);
  spread_roi<T>(p, op, index, roi, first_channel, {{0, level.height}, {0, level.width}},
                shared.warps[threadIdx.x / kWarp],
                AddAtomically<W>{plane, width, width * level.height, cell_bytes});
}

// A tile has one cell for each lane.
constexpr int kTileRows = 4, kTileColumns = kWarp / kTileRows;

ROIOPS_INLINE int64_t tiles_in(const Level& level) {
  return int64_t{ceil_div(level.height, kTileRows)} * ceil_div(level.width, kTileColumns);
}

// Where each RoI may add, worked out once, since every tile looks at every RoI.
struct Extents {
  Pack<int, 4>* cells;  // rows begin and end, columns begin and end
  int* maps;            // level and image, or -1
};
static_assert(sizeof(*Extents::cells) + sizeof(*Extents::maps) == kScratchBytesPerRoi);

// Errs on the wide side: no op reaches more than two cells, plus rounding, beyond a RoI's ends.
template <class W>
__device__ __forceinline__ Span cells_around(W from, W to, int size) {
  const W low = lesser(from, to), high = greater(from, to);
  const W margin = 2 + (fabs(low) + fabs(high)) * W(1e-6);
  return {static_cast<int>(clamp(low - margin, W(0), W(size))),
          static_cast<int>(clamp(high + margin, W(0), W(size))) + 1};
}

constexpr int kExtentThreads = 128;

template <class W>
__device__ __forceinline__ void find_extents(const Pooling& p, Extents extents) {
  const int64_t index = flat_thread();
  if (index >= p.roi_count) return;
  const Roi<W> roi = checked_roi<W>(p, index);
  const Span y = cells_around(roi.box.y1, roi.box.y2, p.levels[roi.level].height);
  const Span x = cells_around(roi.box.x1, roi.box.x2, p.levels[roi.level].width);
  extents.cells[index] = {{y.begin, y.end, x.begin, x.end}};
  extents.maps[index] = roi.usable() ? roi.image * kMaxLevels + roi.level : -1;
}

template <class W>
struct AddToTile {
  W* sums;  // the lane's, a warp apart
  Window window;
  uint32_t width;

  __device__ __forceinline__ void operator()(int y, int x, W value) const {
    sums[((y - window.y.begin) * kTileColumns + x - window.x.begin) * kWarp] += value;
  }

  // The tile has so few rows that comparing is quicker than dividing.
  __device__ __forceinline__ void to_cell(uint32_t cell, W value) const {
    const uint32_t offset = cell - (window.y.begin * width + window.x.begin);
    int row = 0;
#pragma unroll
    for (int r = 1; r < kTileRows; ++r) row += offset >= r * width;
    const uint32_t column = offset - row * width;
    if (row < window.y.size() && column < static_cast<uint32_t>(window.x.size()))
      sums[(row * kTileColumns + column) * kWarp] += value;
  }
};

template <class T, class Op>
struct OwnedShared {
  WarpShared<Work<T>, Op> warps[kBackwardWarps<T>];
  Work<T> sums[kBackwardWarps<T>][kWarp][kWarp];  // by warp, cell and channel: each lane stays in its bank
};

// One block owns a tile of one image for 32 channels. Each warp visits its share of the RoIs in order, with
// every lane adding to sums of its own, and the warps' sums are then added in order. So the result repeats
// bit for bit, and the gradient is written once, with no zero fill and no scratch.
template <class T, class Op>
__device__ __forceinline__ void sum_in_owned_tiles(const Pooling& p, const Op& op, Extents extents) {
  using W = Work<T>;
  constexpr int kWarps = kBackwardWarps<T>;
  using Shared = OwnedShared<T, Op>;
  ROIOPS_SHARED(Shared, shared);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  // Coarse levels have the most RoIs on each tile, so they start first.
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const unsigned slabs = ceil_div(p.channels, kWarp);
  const int first_channel = block % slabs * kWarp, image = block / slabs % p.images;
  int tile = block / slabs / p.images, level_index = 0;
  while (tile >= tiles_in(p.levels[level_index])) tile -= static_cast<int>(tiles_in(p.levels[level_index++]));
  const Level& level = p.levels[level_index];
  const int across = ceil_div(level.width, kTileColumns);
  const int top = tile / across * kTileRows, left = tile % across * kTileColumns;
  const Window window{{top, lesser(top + kTileRows, level.height)},
                      {left, lesser(left + kTileColumns, level.width)}};

  W(*sums)[kWarp] = shared.sums[warp];
#pragma unroll
  for (int cell = 0; cell < kWarp; ++cell) sums[cell][lane] = 0;
  for (int64_t first = warp; first < p.roi_count; first += kWarps * kWarp) {
    const int64_t mine = first + lane * kWarps;
    bool near = false;
    if (mine < p.roi_count && extents.maps[mine] == image * kMaxLevels + level_index) {
      const Pack<int, 4> cells = extents.cells[mine];
      near = !window.within({{cells.at[0], cells.at[1]}, {cells.at[2], cells.at[3]}}).empty();
    }
    for (unsigned pending = __ballot_sync(kAllLanes, near); pending; pending &= pending - 1) {
      const int64_t index = first + (__ffs(pending) - 1) * kWarps;
      spread_roi<T>(p, op, index, read_roi<W>(p, index), first_channel, window, shared.warps[warp],
                    AddToTile<W>{&sums[0][lane], window, static_cast<uint32_t>(level.width)});
    }
  }
  __syncthreads();

  W(*totals)[kWarp + 1] = shared.warps[0].grad;  // by channel and cell
  for (int cell = warp; cell < kWarp; cell += kWarps) {
    W sum = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += shared.sums[w][cell][lane];
    totals[lane][cell] = sum;
  }
  __syncthreads();

  // Lanes run along whichever of channels and cells is contiguous in the gradient.
  for (int other = warp; other < kWarp; other += kWarps) {
    const int c = level.channel_stride == 1 ? lane : other, cell = level.channel_stride == 1 ? other : lane;
    const int y = top + cell / kTileColumns, x = left + cell % kTileColumns;
    if (first_channel + c >= p.channels || y >= level.height || x >= level.width) continue;
    plane_of<T>(level, image, first_channel + c)[y * level.row_stride + x * level.column_stride] =
        narrow<T>(totals[c][cell]);
  }
}

template <class T, class Op>
void launch_backward(void (*atomic)(Pooling, Op), void (*survey)(Pooling, Extents),
                     void (*owned)(Pooling, Op, Extents), const Pooling& p, Op op, Sum sum, Stream stream) {
  const int64_t slabs = ceil_div(p.channels, kWarp);
  if (!sum.scratch) {
    launch(atomic, ceil_div<int64_t>(p.roi_count * slabs, kBackwardWarps<T>), kBackwardThreads<T>, stream, p,
           op);
    return;
  }
  auto* cells = static_cast<Pack<int, 4>*>(sum.scratch);
  const Extents extents{cells, reinterpret_cast<int*>(cells + p.roi_count)};
  launch(survey, ceil_div<int64_t>(p.roi_count, kExtentThreads), kExtentThreads, stream, p, extents);
  int64_t tiles = 0;
  for (int i = 0; i < p.level_count; ++i) tiles += tiles_in(p.levels[i]);
  launch(owned, tiles * p.images * slabs, kBackwardThreads<T>, stream, p, op, extents);
}

}  // namespace roiops::cuda
