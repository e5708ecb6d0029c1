// The forward pass of any pooling op.
//
// In pooling_forward_patches a block takes one patch, of up to 7x8 bins of one RoI, for one channel block: a
// run of consecutive channels. A warp takes one row of the bins. A pooler class puts the results in shared
// memory, from where the stores are contiguous. Blocks go through all RoIs for one channel block before the
// next, so that overlapping RoIs find each other's cells in the L2 cache.
//
// A channel-last map is read in 16-byte packs. A contiguous one is read in place, with lanes along a row
// where bins are wide. If it lies under many RoIs, pooling_transpose.cuh first copies it to channel-last.
// Small calls go to pooling_forward_elements, which gives each pooled value a thread. cuda/tuning.cuh has the
// sizes.
//
// An op supplies its exact rule for one `element`, and a `recorder`.
#pragma once

#include "cuda/pooling/pooling_rows.cuh"
#include "cuda/pooling/pooling_transpose.cuh"

namespace roiops::cuda {

// Pools one element by the exact rule. A RoI that cannot be pooled gives NaN.
template <class T, class Op>
__device__ __forceinline__ void pool_element(const Pooling& p, const Op& op, Element element) {
  const auto roi = checked_roi<Op>(p, element.roi);
  typename Op::Partial result[] = {{NAN}};
  const bool found =
      roi.usable() &&
      op.element(p, roi, element, plane_of<const T>(p.levels[roi.level], roi.image, element.source<Op>(p)),
                 result[0]);
  static_cast<T*>(p.pooled)[element.offset(p)] = narrow<T>(found || !roi.usable() ? result[0].value : 0);
  op.recorder(p, element, roi.level).record(0, found, result);
}

template <class T, class Op>
__global__ void __launch_bounds__(kElementThreads, kElementBlocks<T>)
    pooling_forward_elements(const __grid_constant__ Pooling p, const Op op, const Elements elements) {
  if (flat_thread() < elements.count) pool_element<T>(p, op, elements.at<Op>(flat_thread()));
}

template <class T, class Op>
void forward_by_elements(const Pooling& p, Op op, Stream stream) {
  const Elements elements = Elements::of(p);
  launch(pooling_forward_elements<T, Op>, elements.blocks(), kElementThreads, stream, p, op, elements);
}

// 7x7, 14x14 and 28x28 outputs are whole multiples of this, and four such blocks may use 72 registers.
constexpr int kForwardRows = 7;
// The pitch is odd, so that channels start in different banks.
constexpr int kStagedPitch = kForwardRows * kPatchSide + 1;

// A block's work.
struct Patch {
  int64_t roi;
  Window bins;
  int channel, count;  // the channel block's first, and how many it has
  int pitch;           // from one row of staged bins to the next
};

template <class T, class Pooler>
struct ForwardShared {
  typename Pooler::Tables tables;
  alignas(16) int redo[3];  // a pooler writes all, and sets any if its results will not do
  T staged[Pooler::kChannelsPerBlock][kStagedPitch];
};

struct ForwardGrid {
  Patches patches;
  Divisor rois, patch_columns, patch_bins;
};

// The blocks that must fit on a multiprocessor.
template <class T, class Layout>
constexpr int kForwardBlocks = sizeof(T) == 8 ? 1 : 4;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 750  // where RoIAlign would spill with 72 registers
template <>
constexpr int kForwardBlocks<float, ChannelLast<float>> = 3;
#endif

// The pooler for separable bins. It lists the taps once in shared memory, and gives each row of bins to a
// warp.
//
// The loops have no case for NaN, or for taps that only pad a list. They keep a `probe` that turns NaN when
// that may have mattered, and the block then does its work again by the exact rule.
//
// The op supplies its accumulator `Partial` and the `taps` of a bin.
template <class T, class Layout>
struct ByRows {
  using W = Work<T>;
  static constexpr int kChannelsPerBlock = Layout::kChannelsPerBlock, kBlocks = kForwardBlocks<T, Layout>;

  struct Tables {
    TapTable<W> down, across;
    int level, image;
  };

  template <class Op>
  __device__ __forceinline__ static void pool(const Pooling& p, const Op& op, const Patch& patch,
                                              ForwardShared<T, ByRows>& shared) {
    const int warp = threadIdx.x / kWarp;
    const Window bins = patch.bins;
    Tables& tables = shared.tables;
    if (warp < 2) {
      const Roi<W> roi = read_roi<W>(p, patch.roi);
      const bool listed = roi.usable() && list_taps(p, op, roi, warp, warp ? bins.x : bins.y,
                                                    warp ? tables.across : tables.down);
      if (threadIdx.x % kWarp == 0) shared.redo[warp] = !listed;
      if (threadIdx.x == 0) tables.level = roi.level, tables.image = roi.image, shared.redo[2] = 0;
    }
    __syncthreads();
    if (warp >= bins.y.size() || shared.redo[0] || shared.redo[1]) return;

    const int rows = tables.down.counts[warp];
    const Level& level = p.levels[tables.level];
    W probe = 0;
#pragma unroll 1
    for (int first = 0; first < kChannelsPerBlock && first < patch.count;
         first += Layout::kLanes * Layout::kChannels) {
      const int c = first + threadIdx.x % Layout::kLanes * Layout::kChannels;
      const auto recorder =
          op.recorder(p, {patch.roi, patch.channel + c, bins.y.begin + warp, bins.x.begin}, tables.level);
      T* staged = &shared.staged[c][warp * patch.pitch];
      const BinRow<T> row{plane_of<const T>(level, tables.image, patch.channel + first),
                          level,
                          patch.count - first,
                          bins.x.size(),
                          tables.down.of_bin[warp],
                          rows,
                          tables.across};
      Layout::template pool<typename Op::Partial>(row, probe, [&](int column, const auto& results) {
        const bool found = rows > 0 && tables.across.counts[column] > 0;
#pragma unroll
        for (int i = 0; i < Layout::kChannels; ++i) {
          results[i].finish(probe);
          staged[i * kStagedPitch + column] = narrow<T>(found ? results[i].value : 0);
        }
        recorder.record(column, found, results);
      });
    }
    if (probe != probe) atomicOr(&shared.redo[2], 1);
  }
};

template <class T, class Op, class Pooler>
__global__ void __launch_bounds__(kForwardRows* kWarp, Pooler::kBlocks)
    pooling_forward_patches(const __grid_constant__ Pooling p, const Op op, const ForwardGrid grid) {
  using Shared = ForwardShared<T, Pooler>;
  ROIOPS_SHARED(Shared, shared);
  uint32_t block = blockIdx.x;
  const Window bins = grid.patches.bins(p, grid.patches.count.divmod(block));
  const int64_t index = grid.rois.divmod(block);
  const int channel = block * Pooler::kChannelsPerBlock,
            count = lesser(Pooler::kChannelsPerBlock, p.channels - channel);
  Pooler::pool(p, op, {index, bins, channel, count, grid.patches.columns}, shared);
  __syncthreads();

  // A thread keeps to one bin, and consecutive threads write consecutive elements.
  constexpr int kAtOnce = kWarp / kPatchSide;
  uint32_t first = threadIdx.x;
  const uint32_t slot = grid.patch_bins.divmod(first);
  uint32_t y = slot;
  const int x = grid.patch_columns.divmod(y);
  Element mine{index, channel + static_cast<int>(first), bins.y.begin + static_cast<int>(y),
               bins.x.begin + x};
  if (first >= kAtOnce || mine.y >= bins.y.end || mine.x >= bins.x.end) return;
  if (shared.redo[0] | shared.redo[1] | shared.redo[2]) {
#pragma unroll 1
    for (; mine.channel < channel + count; mine.channel += kAtOnce) pool_element<T>(p, op, mine);
    return;
  }
  T* out = static_cast<T*>(p.pooled) + mine.offset(p);
  const T* staged = &shared.staged[first][slot];
  const uint32_t channel_bytes = in_register<uint32_t>(p.bins_y * p.bins_x * sizeof(T));
  in_runs(ceil_div<uint32_t>(count + kAtOnce - first, kAtOnce) - 1, [&](int from, auto run) {
    T values[decltype(run)::value];
#pragma unroll
    for (int i = 0; i < decltype(run)::value; ++i) values[i] = staged[(from + i) * kAtOnce * kStagedPitch];
#pragma unroll
    for (T value : values) *out = value, out = cell_at(out, kAtOnce, channel_bytes);
  });
}

template <class T, class Pooler, class Op>
void forward_by_patches(const Pooling& p, Op op, Stream stream) {
  const Patches patches = Patches::of(p, kForwardRows);
  const ForwardGrid grid{patches, Divisor::of(p.roi_count), Divisor::of(patches.columns),
                         Divisor::of(patches.rows * patches.columns)};
  launch(pooling_forward_patches<T, Op, Pooler>,
         p.roi_count * patches.count.value * ceil_div(p.channels, Pooler::kChannelsPerBlock),
         greater(patches.rows, 2) * kWarp, stream, p, op, grid);
}

// `Packs` pools what ChannelLast reads, and `Planes` what Planar does.
template <class T, class Packs = ByRows<T, ChannelLast<T>>, class Planes = ByRows<T, Planar<T>>, class Op>
void forward(const Pooling& p, Op op, const Allocate& allocate, Stream stream) {
  if (in_blocks(p.channels >= tuning::kPatchMinChannels && p.bins_y * p.bins_x >= tuning::kPatchMinBins &&
                Elements::of(p).count >
                    tuning::kPatchMinValuesPerSm * device_attribute(cudaDevAttrMultiProcessorCount))) {
    if (ChannelLast<T>::reads(p)) return forward_by_patches<T, Packs>(p, op, stream);
    if (bins_per_cell(p) >= tuning::kTransposeMinBinsPerCell && p.channels % ChannelLast<T>::kChannels == 0 &&
        p.channels >= ChannelLast<T>::kChannelsPerBlock * tuning::kTransposeMinBlockFill) {
      return forward_by_patches<T, Packs>(channel_last_copy<T>(p, allocate, stream), op, stream);
    }
    if (Planar<T>::reads(p)) return forward_by_patches<T, Planes>(p, op, stream);
  }
  forward_by_elements<T>(p, op, stream);
}

}  // namespace roiops::cuda
