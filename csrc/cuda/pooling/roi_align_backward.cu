// The gradient of RoIAlign. A block owns 16x16 cells for 32 channels, and keeps them in registers: a lane has
// one channel, and a warp two columns that lie eight apart, so that even a small RoI occupies most warps. For
// each RoI-tile pair the block transposes the patch's gradient in shared memory, and works out the weight of
// each bin in each of its rows and columns. A warp then multiplies the bins by the horizontal weights, and
// those sums by the vertical ones. The RoIs are added in order and the tile is written once, so this kernel
// is always deterministic. Small calls use the atomics of pooling_sums.cuh.
#include "cuda/pooling/pooling_tiles.cuh"
#include "cuda/pooling/roi_align.cuh"

namespace roiops::cuda {
namespace {

constexpr int kSide = 16, kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kColumns = kSide / kWarps;  // for each warp
constexpr int kBins = kPatchSide * kPatchSide, kLoads = kBins * kWarp / kThreads;

template <class W>
struct alignas(16) RoiTilePair {
  struct alignas(16) Axis {
    W start, bin_size, share;
    int samples;
  } axes[2];            // down and across
  const void* first;    // element of the pooled gradient, in channel 0
  uint16_t bins[2][2];  // the first of the patch and their number, along each axis
};

template <class W>
struct Stage {
  alignas(16) W weights[2][kPatchSide][kSide + 4];  // by axis, bin and cell
  alignas(
      16) uint32_t reached[2][kSide / 4];  // a byte for each cell, with a bit for each bin that has weight
  W grad[kBins][kWarp + 1];
};

template <class W>
struct Shared {
  Tile tile;  // here, to spare registers
  struct alignas(16) {
    Span cells;
    int size;  // of the map
  } sides[2];
  int found_nan, exact;
  PairList<RoiTilePair<W>> list;
  union {
    Stage<W> stages[sizeof(W) == 8 ? 1 : 2];  // one is filled while slower warps still read the other
    W transposed[kWarp][kSide * kSide / 2 + 1];
  };
};

// `grad` is the lane's channel, and `bins` has a bit for each column of bins with weight in column `x`.
// A weight of 0 must keep out a value that is not finite. That is slow, so a block is `exact` only in a
// second try, after it has found a NaN among its sums.
template <class W>
__device__ __forceinline__ void add_column(const Stage<W>& stage, const W* grad, int x, uint32_t bins,
                                           bool exact, W (&sums)[kSide]) {
  W by_row[kPatchSide] = {};
#pragma unroll 1
  do {
    const int j = kWarp - 1 - __clz(bins);
    const W weight = stage.weights[1][j][x];
    W values[kPatchSide];
#pragma unroll
    for (int i = 0; i < kPatchSide; ++i) values[i] = grad[(i * kPatchSide + j) * (kWarp + 1)];
#pragma unroll
    for (int i = 0; i < kPatchSide; ++i) by_row[i] = fma(weight, values[i], by_row[i]);
    bins ^= 1u << j;
  } while (bins);
  if (exact) {
#pragma unroll 1
    for (int i = 0; i < kPatchSide; ++i) {
#pragma unroll
      for (int y = 0; y < kSide; ++y) {
        if (const W weight = stage.weights[0][i][y]; weight != 0) sums[y] = fma(weight, by_row[0], sums[y]);
      }
#pragma unroll
      for (int k = 1; k < kPatchSide; ++k) by_row[k - 1] = by_row[k];
    }
    return;
  }
  // Four rows of cells by two rows of bins at a time, if any of those has weight.
  const auto reached = *reinterpret_cast<const Pack<uint32_t, kSide / 4>*>(stage.reached[0]);
#pragma unroll
  for (int top = 0; top < kSide; top += 4) {
    if (!reached.at[top / 4]) continue;
#pragma unroll
    for (int i = 0; i < kPatchSide; i += 2) {
      if (!(reached.at[top / 4] & 0x03030303u << i)) continue;
      const auto upper = *reinterpret_cast<const Pack<W, 4>*>(&stage.weights[0][i][top]);
      const auto lower = *reinterpret_cast<const Pack<W, 4>*>(&stage.weights[0][i + 1][top]);
#pragma unroll
      for (int y = 0; y < 4; ++y)
        sums[top + y] = fma(lower.at[y], by_row[i + 1], fma(upper.at[y], by_row[i], sums[top + y]));
    }
  }
}

// Lanes run along whichever of channels and columns is contiguous in the gradient.
template <class T>
__device__ __forceinline__ void write_tile(const Level& level, const Tile& tile,
                                           const Work<T> (&sums)[kColumns][kSide], Shared<Work<T>>& shared) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  T* channel_block = plane_of<T>(level, tile.image, tile.channels.begin);
  const int rows = tile.cells.y.size(), columns = tile.cells.x.size(), channels = tile.channels.size();
  const uint32_t cell_bytes = cell_bytes_of<T>(level), width = in_register(level.width);
  const uint32_t corner = tile.cells.y.begin * width + tile.cells.x.begin;
  if (is_channel_last(level)) {
#pragma unroll
    for (int k = 0; k < kColumns; ++k) {
      if (lane >= channels || k * kWarps + warp >= columns) return;
#pragma unroll
      for (int y = 0; y < kSide; ++y) {
        if (y < rows)
          *cell_at(channel_block + lane, corner + y * width + k * kWarps + warp, cell_bytes) =
              narrow<T>(sums[k][y]);
      }
    }
    return;
  }
  constexpr int kHalf = kSide / 2;
#pragma unroll
  for (int top = 0; top < kSide; top += kHalf) {
    if (top) __syncthreads();
#pragma unroll
    for (int y = 0; y < kHalf; ++y) {
#pragma unroll
      for (int k = 0; k < kColumns; ++k)
        shared.transposed[lane][y * kSide + k * kWarps + warp] = sums[k][top + y];
    }
    __syncthreads();
    // A thread keeps to one cell, and takes half of the channels.
    const int cell = threadIdx.x % (kHalf * kSide), y = top + cell / kSide, x = cell % kSide;
    const int first = threadIdx.x / (kHalf * kSide) * (kWarp / 2);
    if (y >= rows || x >= columns) continue;
    const int64_t step = in_register(level.channel_stride);
    T* to = cell_at(channel_block + first * step, corner + y * width + x, cell_bytes);
    in_runs(clamp(channels - first, 0, kWarp / 2), [&](int c, auto run) {
      Work<T> values[decltype(run)::value];
#pragma unroll
      for (Work<T>& value : values) value = shared.transposed[first + c++][cell];
#pragma unroll
      for (Work<T> value : values) *to = narrow<T>(value), to += step;
    });
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 3)
    roi_align_backward_tiles(const __grid_constant__ Pooling p, const __grid_constant__ Tiling tiling,
                             const Sampling sampling) {
  using W = Work<T>;
  ROIOPS_SHARED(Shared<W>, shared);
  if (threadIdx.x == 0) shared.found_nan = shared.exact = 0;
  if (!begin_tile<T, Upright<W>>(p, tiling, shared.tile)) return;
  const Tile& tile = shared.tile;
  if (threadIdx.x == 0) {  // the listing's barriers come before any use
    shared.sides[0] = {tile.cells.y, p.levels[tile.level].height};
    shared.sides[1] = {tile.cells.x, p.levels[tile.level].width};
  }
  W sums[kColumns][kSide];

  const auto describe = [&](int64_t index, const Roi<W>& roi, Window bins, RoiTilePair<W>& pair) {
    const auto [y, x] = align_axes(p, roi, sampling);
    pair = {{{y.start, y.bin_size, y.share, y.samples}, {x.start, x.bin_size, x.share, x.samples}},
            static_cast<const T*>(p.pooled) +
                Element{index, tile.channels.begin, bins.y.begin, bins.x.begin}.offset(p),
            {{uint16_t(bins.y.begin), uint16_t(bins.y.size())},
             {uint16_t(bins.x.begin), uint16_t(bins.x.size())}}};
    return !tile.cells.within({y.reach(bins.y), x.reach(bins.x)}).empty();
  };

  const auto add_pairs = [&](int count) {
    // A thread loads one bin of eight channels, one RoI-tile pair ahead.
    const uint32_t thread = reread_thread_index();
    const int lane = thread % kWarp, warp = thread / kWarp, bin = thread % kBins,
              first_channel = thread / kBins * kLoads;
    T values[kLoads];
    const auto fetch = [&](const RoiTilePair<W>& pair) {
      const uint32_t channel_bytes = p.bins_y * p.bins_x * sizeof(T);
      const int last = tile.channels.size() - 1;
      const int i = lesser<int>(bin / kPatchSide, pair.bins[0][1] - 1),
                j = lesser<int>(bin % kPatchSide, pair.bins[1][1] - 1);
      const T* grad = cell_at(static_cast<const T*>(pair.first), i * p.bins_x + j, sizeof(T));
      if (last == kWarp - 1) {
        grad = cell_at(grad, first_channel, channel_bytes);
#pragma unroll
        for (int c = 0; c < kLoads; ++c) values[c] = load(cell_at(grad, c, channel_bytes));
      } else {
#pragma unroll
        for (int c = 0; c < kLoads; ++c)
          values[c] = load(cell_at(grad, lesser(in_register(first_channel) + c, last), channel_bytes));
      }
    };
    // It also works out one weight: the first four warps those down, and the others those across.
    const int axis = warp / (kWarps / 2), place = thread / kPatchSide % kSide, of_bin = lane % kPatchSide;

    fetch(shared.list[0]);
#pragma unroll 1
    for (int v = 0; v < count; ++v) {
      Stage<W>& stage = shared.stages[sizeof(W) == 8 ? 0 : v % 2];
      const RoiTilePair<W>& pair = shared.list[v];
      const typename RoiTilePair<W>::Axis along = pair.axes[axis];
      const auto side = shared.sides[axis];
      W weight = 0;
      const int own_bin = pair.bins[axis][0] + of_bin, cell = side.cells.begin + place, size = side.size;
      const bool present = (of_bin < pair.bins[axis][1]) & (cell < side.cells.end);
      if (sampling.ratio == 2) {
        const AlignAxis<W> two{along.start, along.bin_size, 2, size, false, W(0.5)};
        const auto of_sample = [&](int i) {
          return weight_on(W(cell), clamp_sample(two.position(own_bin, i), W(size)));
        };
        weight = (of_sample(0) + of_sample(1)) * (present ? W(0.5) : W(0));
      } else if (present) {
        weight =
            AlignAxis<W>{along.start, along.bin_size, along.samples, size, sampling.ratio <= 0, along.share}
                .weight(own_bin, cell);
      }
      stage.weights[axis][of_bin][place] = weight;
      const uint32_t reached = __ballot_sync(kAllLanes, weight != 0);
#pragma unroll
      for (int c = 0; c < kLoads; ++c) stage.grad[bin][first_channel + c] = widen(values[c]);
      if (lane == 0) stage.reached[axis][place / 4] = reached;
      if (v + 1 < count) fetch(shared.list[v + 1]);
      __syncthreads();

#pragma unroll
      for (int k = 0; k < kColumns; ++k) {
        const int x = k * kWarps + warp;
        const uint32_t bins = stage.reached[1][x / 4] >> x % 4 * kPatchSide & 0xff;
        if (bins) add_column(stage, &stage.grad[0][lane], x, bins, shared.exact, sums[k]);
      }
      if (sizeof(W) == 8) __syncthreads();
    }
  };

#pragma unroll 1
  for (;;) {
#pragma unroll
    for (int i = 0; i < kSide * kColumns; ++i) sums[i / kSide][i % kSide] = 0;
    for_each_batch_of_pairs<Upright<W>>(p, tiling, tile, shared.list, describe, add_pairs);
    const bool was_exact = shared.exact;
    W probe = 0;
#pragma unroll
    for (int i = 0; i < kSide * kColumns; ++i) probe += sums[i / kSide][i % kSide];
    if (probe != probe) atomicOr(&shared.found_nan, 1);
    __syncthreads();
    if (was_exact || !shared.found_nan) break;
    if (threadIdx.x == 0) shared.exact = 1;  // the listing's barriers come before any use
  }
  if (!add_up_parts<W, kThreads, kColumns * kSide>(tiling, shared.tile,
                                                   [&](int i) -> W& { return sums[i / kSide][i % kSide]; }))
    return;
  write_tile<T>(p.levels[tile.level], tile, sums, shared);
}

}  // namespace

void roi_align_backward(const Pooling& p, Sampling sampling, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const AlignElements<Upright<Work<T>>> op{{}, sampling};
    if (!queue.ordered && !in_blocks(tiles_are_faster<T>(p, tuning::kRoiAlignTiles)))
      return backward_by_elements<T>(p, op, queue);
    const TileDesign design{kThreads, kWarp, kWarp * kSide * kSide, tuning::kRoiAlignMinPairs,
                            Patches::of(p, kPatchSide)};
    backward_by_tiles(
        roi_align_backward_tiles<T>, p, op, design, [](const Level&) { return std::pair(kSide, kSide); },
        queue, sampling);
  });
}

}  // namespace roiops::cuda
