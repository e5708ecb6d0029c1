// Rotated RoIAlign, for the kernels of pooling_forward.cuh. Its bins are not separable, so it has two poolers
// of its own. Both give a row of bins to a warp, and read cells of weight 0 too, so a NaN sends the block to
// the exact rule.
#include "cuda/pooling/pooling_forward.cuh"
#include "cuda/pooling/roi_align_rotated.cuh"

namespace roiops::cuda {
namespace {

// The most samples along a side of a bin that a pooler takes. Beyond it most samples may be off the map, and
// the exact rule leaves those out.
constexpr int kMaxSamples = 64;

template <class W>
struct Placed {
  alignas(16) RotatedGrid<W> grid;
  const void* channel_block;  // the plane of its first channel
  int level;
};

// One thread places the RoI for the block. Returns, after a barrier, whether a pooler can take it.
template <class T, class W>
__device__ __forceinline__ bool place(const Pooling& p, int ratio, const Patch& patch, Placed<W>& placed,
                                      int (&redo)[3]) {
  if (threadIdx.x == 0) {
    const RotatedRoi<W> roi = read_rotated_roi<W>(p, patch.roi);
    const RotatedGrid<W> grid = rotated_grid(p, roi, ratio);
    placed = {grid, plane_of<T>(p.levels[roi.level], roi.image, patch.channel), roi.level};
    redo[0] = !roi.usable() || greater(grid.v.samples, grid.u.samples) > kMaxSamples;
    redo[1] = redo[2] = 0;
  }
  __syncthreads();
  return !redo[0];
}

template <class W, int kCount, class Read, int kChannels>
__device__ __forceinline__ void add_cells(const Corners<W, kCount>& corners, Read read,
                                          W (&sums)[kChannels]) {
  decltype(read(0)) values[kCount];
  each<kCount>([&](int i) { values[i] = read(corners.cells[i]); });
  each<kCount>([&](int i) {
    each<kChannels>([&](int c) { sums[c] = fma(corners.weights[i], widen(values[i].at[c]), sums[c]); });
  });
}

// The pooler for channel-last maps. Half a warp takes a bin, with 16 bytes of channels to a lane.
template <class T>
struct ByPacks {
  using W = Work<T>;
  using Layout = ChannelLast<T>;
  using Tables = Placed<W>;
  static constexpr int kChannelsPerBlock = Layout::kChannelsPerBlock, kBlocks = sizeof(T) == 8 ? 1 : 4;

  __device__ __forceinline__ static void pool(const Pooling& p, const RotatedElements<W>& op,
                                              const Patch& patch, ForwardShared<T, ByPacks>& shared) {
    if (!place<T>(p, op.ratio, patch, shared.tables, shared.redo)) return;
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp,
              c = lane % Layout::kLanes * Layout::kChannels;
    if (warp >= patch.bins.y.size() || c >= patch.count) return;
    const RotatedGrid<W> grid = shared.tables.grid;
    const Level& level = p.levels[shared.tables.level];
    const Layout read(static_cast<const T*>(shared.tables.channel_block) + c, level, 0);
    W probe = 0;
#pragma unroll 1
    for (int bin = lane / Layout::kLanes; bin < patch.bins.x.size(); bin += kWarp / Layout::kLanes) {
      W sums[Layout::kChannels] = {};
#pragma unroll 1
      for (int row = 0; row < grid.v.samples; ++row) {
        const W at_v = grid.v.position(patch.bins.y.begin + warp, row);
#pragma unroll 1
        for (int column = 0; column < grid.u.samples; ++column) {
          const RotatedSample<W> sample =
              grid.sample(at_v, grid.u.position(patch.bins.x.begin + bin, column));
          add_cells(Corners<W>::on_map(sample, grid.width), read, sums);
        }
      }
      each<Layout::kChannels>([&](int i) {
        probe += sums[i];
        shared.staged[c + i][warp * patch.pitch + bin] = narrow<T>(sums[i]);
      });
    }
    if (probe != probe) atomicOr(&shared.redo[2], 1);
  }
};

// The pooler for any other layout, which is fastest on contiguous rows. A line of samples crosses the rows of
// the map, so reading them in place would take a sector for each value. The block first finds the run of
// cells that its samples touch in each row, which is their footprint. It copies that to shared memory four
// channels at a time, with lanes along the rows. Four lanes then share a bin's samples. Samples too far apart
// for that are read in place.
template <class T>
struct ByFootprint {
  using W = Work<T>;
  using Layout = Planar<T>;
  // Fewer channels repay the footprint less, and more push each other out of the L2 cache.
  static constexpr int kChannelsPerBlock = 24, kBlocks = sizeof(T) == 8 ? 1 : 4;
  static constexpr int kChannels = Layout::kChannels, kRows = 2 * kWarp, kSlotsByThread = 4;

  // Row y of the map is entry y % kRows, whose run takes in all between the rows that share it.
  struct Tables : Placed<W> {
    uint32_t first[kRows], end[kRows];  // cells
    uint32_t filled[kRows];             // slots, by the runs up to this one
    uint32_t shift[kRows];              // from a cell to its slot
    Pack<W, kChannels> slots[kForwardRows * kWarp * kSlotsByThread];

    __device__ __forceinline__ static bool on_map(const RotatedSample<W>& sample) {
      return sample.y.low_weight > 0 && sample.x.low_weight > 0;
    }

    __device__ __forceinline__ void take_in(const RotatedSample<W>& sample) {
      if (!on_map(sample)) return;
      each<2>([&](int i) {
        const uint32_t y = i ? sample.y.high : sample.y.low, row = y * this->grid.width;
        atomicMin(&first[y % kRows], row + sample.x.low);
        atomicMax(&end[y % kRows], row + sample.x.high + 1);
      });
    }

    // One whole warp must call it.
    __device__ __forceinline__ void give_out_slots() {
      const uint32_t row = 2 * threadIdx.x;
      uint32_t sizes[2];
      each<2>([&](int i) { sizes[i] = end[row + i] ? lesser(end[row + i] - first[row + i], 1u << 16) : 0; });
      uint32_t slot = warp_inclusive_sum(sizes[0] + sizes[1]) - sizes[0] - sizes[1];
      each<2>([&](int i) { shift[row + i] = slot - first[row + i], filled[row + i] = slot += sizes[i]; });
    }

    __device__ __forceinline__ uint32_t cell_in(uint32_t slot) const {
      uint32_t row = 0;
#pragma unroll
      for (int half = kRows / 2; half; half /= 2) row += filled[row + half - 1] <= slot ? half : 0;
      return slot - shift[row];
    }

    __device__ __forceinline__ Corners<W> slots_of(const RotatedSample<W>& sample) const {
      const auto row = [&](uint32_t y) { return y * this->grid.width + shift[y % kRows]; };
      return on_map(sample) ? Corners<W>::of(sample, row(sample.y.low), row(sample.y.high)) : Corners<W>{};
    }
  };

  struct Sum {
    W value;

    __device__ __forceinline__ void merge(Sum other) { value += other.value; }
    __device__ __forceinline__ Sum from_lane(int distance) const {
      return {__shfl_xor_sync(kAllLanes, value, distance)};
    }
  };

  // A lane has every other sample of every other row of its bin. In pairs, it has those of every row.
  template <bool kInPairs = false, class Body>
  __device__ __forceinline__ static void for_each_sample(const RotatedGrid<W>& grid, const Patch& patch,
                                                         Body body) {
    const uint32_t thread = reread_thread_index();
    const int y = patch.bins.y.begin + thread / kWarp, x = patch.bins.x.begin + thread % kWarp / 4;
    if (y >= patch.bins.y.end || x >= patch.bins.x.end) return;
#pragma unroll 1
    for (int row = kInPairs ? 0 : thread % 2; row < grid.v.samples; row += kInPairs ? 1 : 2) {
#pragma unroll 1
      for (int column = thread / 2 % 2; column < grid.u.samples; column += 2)
        body(grid.sample(grid.v.position(y, row), grid.u.position(x, column)));
    }
  }

  __device__ __forceinline__ static void pool(const Pooling& p, const RotatedElements<W>& op,
                                              const Patch& patch, ForwardShared<T, ByFootprint>& shared) {
    Tables& tables = shared.tables;
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    if (threadIdx.x < kRows) tables.first[threadIdx.x] = UINT32_MAX, tables.end[threadIdx.x] = 0;
    if (!place<T>(p, op.ratio, patch, tables, shared.redo)) return;
    const RotatedGrid<W>& grid = tables.grid;
    RotatedSample<W> last{};
    for_each_sample(grid, patch, [&](const RotatedSample<W>& sample) { tables.take_in(last = sample); });
    __syncthreads();
    if (warp == 0) tables.give_out_slots();
    __syncthreads();

    const auto from_map = [&](int c) {
      return Layout(static_cast<const T*>(tables.channel_block), p.levels[tables.level], patch.count, c);
    };
    const auto from_slots = [&](uint32_t slot) { return tables.slots[slot]; };
    T* staged = &shared.staged[lane % 4][warp * patch.pitch + lane / 4];
    const bool has_bin = warp < patch.bins.y.size() && lane / 4 < patch.bins.x.size();
    const auto emit = [&](int c, const W(&sums)[kChannels]) {
      const auto pair = [&](int i) { return Layout::trade(Sum{sums[i]}, Sum{sums[i + 1]}, 1); };
      const Sum lower = pair(0), upper = pair(2);
      const W sum = Layout::trade(lower, upper, 2).value;
      if (has_bin) staged[c * kStagedPitch] = narrow<T>(sum);
      if (has_bin && sum != sum) atomicOr(&shared.redo[2], 1);
    };

    const uint32_t count = tables.filled[kRows - 1];
    if (count == 0 || count > blockDim.x * kSlotsByThread) {
#pragma unroll 1
      for (int c = 0; c < patch.count; c += kChannels) {
        const Layout read = from_map(c);
        W sums[kChannels] = {};
        // Two lanes take a sample's two columns, which mostly lie in one sector.
        for_each_sample<true>(grid, patch, [&](const RotatedSample<W>& sample) {
          add_cells(Corners<W>::on_map(sample, grid.width).column(lane % 2), read, sums);
        });
        emit(c, sums);
      }
      return;
    }

    uint32_t cells[kSlotsByThread] = {};
    using Values = Pack<T, kChannels>[kSlotsByThread];
    const auto each_slot = [&](auto body) {
      each<kSlotsByThread>([&](int i) {
        if (const uint32_t slot = i * blockDim.x + threadIdx.x; slot < count) body(i, slot);
      });
    };
    each_slot([&](int i, uint32_t slot) { cells[i] = tables.cell_in(slot); });
    const auto fetch = [&](int c, Values& values) {
      const Layout read = from_map(c);
      each_slot([&](int i, uint32_t) { values[i] = read(cells[i]); });
    };
    const auto store = [&](int c, const Values& values) {
      if (c) __syncthreads();
      each_slot([&](int i, uint32_t slot) {
        Pack<W, kChannels> wide;
        each<kChannels>([&](int k) { wide.at[k] = widen(values[i].at[k]); });
        tables.slots[slot] = wide;
      });
    };
    if (grid.v.samples > 2 || grid.u.samples > 2) {
#pragma unroll 1
      for (int c = 0; c < patch.count; c += kChannels) {
        Values values = {};
        fetch(c, values), store(c, values), __syncthreads();
        W sums[kChannels] = {};
        for_each_sample(grid, patch, [&](const RotatedSample<W>& sample) {
          add_cells(tables.slots_of(sample), from_slots, sums);
        });
        emit(c, sums);
      }
      return;
    }
    // A lane with one sample keeps its corners, and has room to load the next channels meanwhile.
    Values values = {};
    fetch(0, values);
    const Corners<W> corners = tables.slots_of(last);
#pragma unroll 1
    for (int c = 0; c < patch.count; c += kChannels) {
      store(c, values);
      if (c + kChannels < patch.count) fetch(c + kChannels, values);
      __syncthreads();
      W sums[kChannels] = {};
      add_cells(corners, from_slots, sums);
      emit(c, sums);
    }
  }
};

}  // namespace

void roi_align_rotated_forward(const Pooling& p, int ratio, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    forward<T, ByPacks<T>, ByFootprint<T>>(p, RotatedElements<Work<T>>{{}, ratio}, queue.allocate,
                                           queue.stream);
  });
}

}  // namespace roiops::cuda
