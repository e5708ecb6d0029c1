// The steps of the maps' gradient that are the same for every source of points. See bins.cuh.
#include "cuda/deformable/bins.cuh"
#include "cuda/scratch.cuh"

namespace roiops::cuda {
namespace {

constexpr uint32_t kWarpBits = 5, kBlockBits = 8;
static_assert(1 << kWarpBits == kWarp && 1 << kBlockBits == kDeformableThreads);

struct PlaceShared {
  uint32_t of_warp[kDeformableWarps], first;
};

// Turns counts into places, with a thread for each bin. Blocks take their places in any order, which no sum
// depends on.
__global__ void __launch_bounds__(kDeformableThreads)
    deformable_backward_places(const Bins bins, const PlaneGrid grid) {
  ROIOPS_SHARED(PlaceShared, shared);
  uint32_t block, count = 0;
  const uint32_t plane = grid.plane(block).index, cell = block * kDeformableThreads + threadIdx.x;
  if (cell < bins.cells) {
    for (uint32_t slice = 0; slice < bins.slices; ++slice) count += *bins.start(plane, slice, cell);
  }
  uint32_t end = warp_inclusive_sum(count);
  if (threadIdx.x % kWarp == kWarp - 1) shared.of_warp[threadIdx.x / kWarp] = end;
  __syncthreads();
  for (uint32_t warp = 0; warp < threadIdx.x / kWarp; ++warp) end += shared.of_warp[warp];
  if (threadIdx.x == kDeformableThreads - 1) shared.first = atomicAdd(bins.used + plane, end);
  __syncthreads();
  if (cell >= bins.cells) return;
  uint32_t place = shared.first + end - count;
  for (uint32_t slice = 0; slice <= bins.slices; ++slice) {
    uint32_t* start = bins.start(plane, slice, cell);
    const uint32_t in_slice = *start;
    *start = place, place += in_slice;
  }
}

// The four bins whose points may read a cell of a level, as one list. Its item i, for the first corner with i
// below ends[corner], is at place i + firsts[corner].
struct CellList {
  uint32_t firsts[4] = {}, ends[4] = {};

  CellList() = default;
  __device__ __forceinline__ CellList(const Bins& bins, uint32_t plane, const BoundedLevel& level, int cell) {
    const uint32_t *starts = bins.start(plane, 0, 0), *stops = bins.start(plane, bins.slices, 0);
    each<4>([&](int corner) {
      const int bin = cell - corner % 2 - corner / 2 * level.width;
      firsts[corner] = load_channels<1>(starts, bin, bin >= level.first_cell).at[0];
      ends[corner] = load_channels<1>(stops, bin, bin >= level.first_cell).at[0];
    });
    uint32_t count = 0;
    each<4>([&](int corner) {
      const uint32_t size = ends[corner] - firsts[corner];
      firsts[corner] -= count, ends[corner] = count += size;
    });
  }

  __device__ __forceinline__ uint32_t size() const { return ends[3]; }
};

// A group of lanes spans the channels, and a team of groups shares out the points of a cell.
template <class T, int kVector>
struct Team {
  using W = Work<T>;
  static constexpr int kBatch = 4;  // loads that go out together

  const Bins& bins;
  const BinnedPoint<W>* sorted;  // of this plane
  const T* grads;                // at this lane's channels
  uint32_t row_stride, lane_bits, bits;

  // Adds the points that fall to this group. Each lane reads one, and then the group goes through those of
  // its lanes. The whole warp must call it.
  __device__ __forceinline__ void add(W (&sums)[kVector], const BoundedLevel& level,
                                      const CellList& list) const {
    const uint32_t lanes = 1 << lane_bits, rank = threadIdx.x & (lanes - 1),
                   leader = threadIdx.x % kWarp - rank;
    const uint32_t threads = 1 << bits, group = (threadIdx.x & (threads - 1)) >> lane_bits;
#pragma unroll 1
    for (uint32_t item = (rank << (bits - lane_bits)) + group;; item += threads) {
      const uint32_t listed = __ballot_sync(kAllLanes, item < list.size());
      if (!listed) return;
      int offset = -1;
      W weight = 0;
      if (item < list.size()) {
        const auto& [firsts, ends] = list;
        const bool below = item >= ends[1], right = item >= (below ? ends[2] : ends[0]);
        const uint32_t first = below ? (right ? firsts[3] : firsts[2]) : (right ? firsts[1] : firsts[0]);
        const BinnedPoint<W> point = load(sorted + uint32_t{first + item});
        uint32_t query = point.number;
        const int within = bins.per_query.divmod(query);
        if (within >= level.first_point && within < level.end_point && point.y.reads(below) &&
            point.x.reads(right)) {
          offset = query * row_stride, weight = point.y.share(below) * point.x.share(right) * point.weight;
        }
      }
#pragma unroll 1
      for (uint32_t step = 0; step < lanes; step += kBatch) {
        if (step && !__any_sync(kAllLanes, listed >> (leader + step) & 1)) break;
        Pack<T, kVector> values[kBatch];
        each<kBatch>([&](int k) {
          const int from = __shfl_sync(kAllLanes, offset, leader + step + k);
          values[k] = load_channels<kVector>(grads, from, from >= 0);
        });
        each<kBatch>([&](int k) {
          const W factor = __shfl_sync(kAllLanes, weight, leader + step + k);
          each<kVector>([&](int c) { sums[c] = fma(widen(values[k].at[c]), factor, sums[c]); });
        });
      }
    }
  }
};

// Who sums a cell. That depends only on its number of points, and so does the order of the sum.
enum TeamSize { kBlockTeam, kWarpTeam, kGroupTeam, kNoTeam, kTeamSizes };

// A coarse level's cells have many more points than a fine one's. With several levels, a block therefore
// takes its cells in chunks from all over the plane. With one it takes a single chunk, which is better for
// the caches.
constexpr uint32_t kChunkBits = 2;
constexpr uint32_t kMinCellBits = 3;  // a cell for each warp

struct CellBlocks {
  PlaneGrid grid;
  uint32_t cell_bits, chunk_bits, lane_bits;  // a block has 2^cell_bits cells

  __device__ __forceinline__ uint32_t cell(uint32_t block, uint32_t index) const {
    const uint32_t chunk = (index >> chunk_bits) * grid.blocks_per_plane.value + block;
    return (chunk << chunk_bits) + (index & ((1 << chunk_bits) - 1));
  }
};

template <class T, int kVector>
struct CellsShared {
  Work<T> parts[kDeformableWarps][kVector][kWarp];
  uint32_t counts[kTeamSizes];
  uint32_t levels_of[kDeformableThreads];            // a bit for each level that holds the cell
  uint8_t cells_of[kTeamSizes][kDeformableThreads];  // as indices within the block
  LevelTable levels;
};

template <class T, int kVector>
__device__ __forceinline__ void write_cell(const Sampled& p, GradValueForm form, int64_t offset,
                                           Work<T> (&sums)[kVector]) {
  each<kVector>([&](int c) { sums[c] += 0; });  // whether a sum was -0 depends on the warp's other cells
  if (!form.wide) return store_channels(static_cast<T*>(p.grad_value) + offset, sums);
  Work<T>* to = static_cast<Work<T>*>(p.grad_value) + offset;
  if (form.accumulate) {
    const auto before = *reinterpret_cast<const Pack<Work<T>, kVector>*>(to);
    each<kVector>([&](int c) { sums[c] += before.at[c]; });
  }
  store_channels(to, sums);
}

// A thread first counts the points of each cell. Teams then sum the cells, from the most crowded down.
template <class T, int kVector>
__global__ void __launch_bounds__(kDeformableThreads, kDeformableBlocks<T>)
    deformable_backward_cells(const Sampled p, const __grid_constant__ LevelSource levels, const Bins bins,
                              const CellBlocks blocks, const GradValueForm form) {
  using W = Work<T>;
  using Shared = CellsShared<T, kVector>;
  ROIOPS_SHARED(Shared, shared);
  if (threadIdx.x < kTeamSizes) shared.counts[threadIdx.x] = 0;
  levels.fill(shared.levels, p.cells);
  uint32_t block;
  const Plane plane = blocks.grid.plane(block);
  if (threadIdx.x >> blocks.cell_bits == 0 && blocks.cell(block, threadIdx.x) < bins.cells) {
    const int cell = blocks.cell(block, threadIdx.x);
    uint32_t found = 0, most = 0;
#pragma unroll 1
    for (int index = 0; index < levels.count; ++index) {  // levels may overlap
      found |= uint32_t{cell >= shared.levels.at[index].first_cell && cell < shared.levels.at[index].end_cell}
               << index;
    }
    shared.levels_of[threadIdx.x] = found;
#pragma unroll 1
    for (; found; found &= found - 1)
      most = greater(most, CellList(bins, plane.index, shared.levels.at[__ffs(found) - 1], cell).size());
    const TeamSize size = most > tuning::kWarpMaxCellPoints    ? kBlockTeam
                          : most > tuning::kGroupMaxCellPoints ? kWarpTeam
                          : most                               ? kGroupTeam
                                                               : kNoTeam;
    shared.cells_of[size][atomicAdd(&shared.counts[size], 1u)] = static_cast<uint8_t>(threadIdx.x);
  }
  __syncthreads();

  const uint32_t lanes = 1 << blocks.lane_bits, channels = p.channels, row_stride = p.heads * channels;
  const auto* sorted = static_cast<const BinnedPoint<W>*>(bins.sorted) + bins.first_of(plane.index);
#pragma unroll 1
  for (uint32_t first_channel = 0; first_channel < channels; first_channel += lanes * kVector) {
    const uint32_t channel = first_channel + (threadIdx.x & (lanes - 1)) * kVector;
    const T* grads = in_register(static_cast<const T*>(p.out) + dense_start(p, plane, p.queries) +
                                 lesser(channel, channels - kVector));
    const auto write = [&](uint32_t cell, W(&sums)[kVector]) {
      if (channel < channels)
        write_cell<T>(p, form, dense_start(p, plane, p.cells) + (cell * row_stride + channel), sums);
    };
#pragma unroll 1
    for (uint32_t i = threadIdx.x >> blocks.lane_bits; i < shared.counts[kNoTeam] && !form.accumulate;
         i += kDeformableThreads >> blocks.lane_bits) {
      W zeros[kVector] = {};
      write(blocks.cell(block, shared.cells_of[kNoTeam][i]), zeros);
    }
#pragma unroll 1
    for (int size = kBlockTeam; size < kNoTeam; ++size) {
      const uint32_t bits = size == kBlockTeam  ? kBlockBits
                            : size == kWarpTeam ? kWarpBits
                                                : blocks.lane_bits;
      const Team<T, kVector> team{bins, sorted, grads, row_stride, blocks.lane_bits, bits};
      // Groups start from the last warp, which may have had one cell fewer of the size before.
      const uint32_t thread = size == kGroupTeam ? threadIdx.x ^ (kDeformableThreads - kWarp) : threadIdx.x;
#pragma unroll 1
      for (uint32_t i = thread >> bits; __any_sync(kAllLanes, i < shared.counts[size]);
           i += kDeformableThreads >> bits) {
        const bool busy = i < shared.counts[size];
        const uint32_t index = busy ? shared.cells_of[size][i] : 0, cell = blocks.cell(block, index);
        W sums[kVector] = {};
        uint32_t left = busy ? shared.levels_of[index] : 0;
        do {
          const BoundedLevel& level = shared.levels.at[left ? __ffs(left) - 1 : 0];
          team.add(sums, level, left ? CellList(bins, plane.index, level, cell) : CellList());
          left &= left - 1;
        } while (__any_sync(kAllLanes, left));
        sum_across(sums, lanes, 1 << lesser(bits, kWarpBits));
        if (size == kBlockTeam) {
          each<kVector>([&](int c) { shared.parts[threadIdx.x / kWarp][c][threadIdx.x % kWarp] = sums[c]; });
          __syncthreads();
#pragma unroll 1
          for (int warp = 1; warp < kDeformableWarps && threadIdx.x < lanes; ++warp)
            each<kVector>([&](int c) { sums[c] += shared.parts[warp][c][threadIdx.x]; });
          __syncthreads();
        }
        if (busy && (threadIdx.x & ((1 << bits) - 1)) < lanes) write(cell, sums);
      }
    }
  }
}

}  // namespace

Bins allocate_bins(const Sampled& p, int per_query, const Queue& queue) {
  const int64_t planes = int64_t{p.images} * p.heads, points = p.queries * per_query;
  Bins bins{};
  bins.cells = p.cells, bins.slices = 1, bins.points = uint32_t(points);
  bins.per_query = Divisor::of(per_query);
  while (queue.ordered && bins.slices < tuning::kBinMaxSlices && int64_t{2} * bins.slices * p.cells <= points)
    bins.slices *= 2;
  const size_t point_bytes = with_work_type(p.dtype, [](auto w) { return sizeof(BinnedPoint<decltype(w)>); });
  Zeroed zeroed;
  const auto divide = [&](void* memory) {
    Arena arena(memory);
    bins.used = arena.take<uint32_t>(planes);
    bins.starts = arena.take<uint32_t>(planes * (bins.slices + 1) * p.cells);
    zeroed = arena.all_so_far();
    bins.arrivals = arena.take<uint32_t>(planes * points);
    bins.numbers = queue.ordered ? arena.take<uint32_t>(planes * points) : nullptr;
    bins.sorted = arena.take<char>(planes * points * point_bytes);
    return arena.bytes();
  };
  divide(queue.allocate(divide(nullptr)));
  check(cudaMemsetAsync(zeroed.words, 0, zeroed.count * sizeof(uint32_t),
                        static_cast<cudaStream_t>(queue.stream)));
  return bins;
}

void place_bins(const Sampled& p, const Bins& bins, Stream stream) {
  const PlaneGrid grid = PlaneGrid::of(p, p.cells, kDeformableThreads);
  launch(deformable_backward_places, grid.blocks, kDeformableThreads, stream, bins, grid);
}

void sum_bins(const Sampled& p, const LevelSource& levels, const Bins& bins, GradValueForm form,
              Stream stream) {
  with_vector(p, [&](auto element, auto vector) {
    using T = decltype(element);
    constexpr int kVector = decltype(vector)::value;
    CellBlocks blocks{{}, kBlockBits, 0, 0};
    blocks.lane_bits = lane_bits_for(greater(p.channels / kVector, Team<T, kVector>::kBatch));
    const int64_t wanted = tuning::kCellBlocksPerSm * device_attribute(cudaDevAttrMultiProcessorCount);
    const double bytes_per_cell = 4.0 * bins.points / p.cells * p.channels * sizeof(T);
    for (;; --blocks.cell_bits) {
      blocks.grid = PlaneGrid::of(p, p.cells, 1 << blocks.cell_bits);
      const bool small = blocks.grid.blocks >= wanted &&
                         bytes_per_cell * (1 << blocks.cell_bits) <= tuning::kCellBlockMaxBytes;
      if (small || blocks.cell_bits == kMinCellBits) break;
    }
    blocks.chunk_bits = levels.count > 1 ? kChunkBits : blocks.cell_bits;
    launch(deformable_backward_cells<T, kVector>, blocks.grid.blocks, kDeformableThreads, stream, p, levels,
           bins, blocks, form);
  });
}

}  // namespace roiops::cuda
