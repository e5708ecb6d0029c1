// The steps of the maps' gradient that are the same for every source of points. See bins.cuh.
#include "cuda/deformable/bins.cuh"

namespace roiops::cuda {
namespace {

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

// A group of lanes spans the channels, and a team of groups, within a warp, shares out the points of a cell.
struct Teams {
  PlaneGrid grid;
  int lane_bits, team_bits;
};

template <class T, int kVector>
struct CellSum {
  using W = Work<T>;
  static constexpr int kBatch = 4;  // loads that go out together

  const Bins& bins;
  const LevelTable& table;
  int level_count;
  uint32_t plane, row_stride, lane_bits;
  const T* grads;  // at this lane's channels

  // Adds the points of `cell` that fall to this warp, as part of a team of 2^team_bits threads. It leaves out
  // a level with more than `most` points, and returns whether it did. The whole warp must call it.
  __device__ __forceinline__ bool add(W (&sums)[kVector], int cell, uint32_t team_bits, uint32_t most) const {
    bool crowded = false;
#pragma unroll 1
    for (int index = 0; index < level_count; ++index) {  // levels may overlap
      const BoundedLevel& level = table.at[index];
      const bool on_level = cell >= level.first_cell && cell < level.end_cell;
      if (!__any_sync(kAllLanes, on_level)) continue;
      uint32_t firsts[4], ends[4], count = 0;
      each<4>([&](int corner) {
        const int bin = cell - corner % 2 - corner / 2 * level.width;
        firsts[corner] = ends[corner] = 0;
        if (!on_level || bin < level.first_cell) return;
        firsts[corner] = load(bins.start(plane, 0, bin));
        ends[corner] = load(bins.start(plane, bins.slices, bin));
      });
      // The four bins become one list. Its item i, if below ends[corner], is at i + firsts[corner].
      each<4>([&](int corner) {
        const uint32_t size = ends[corner] - firsts[corner];
        firsts[corner] -= count, ends[corner] = count += size;
      });
      if (count > most) crowded = true, ends[3] = 0;
      add_list(sums, level, firsts, ends, team_bits);
    }
#pragma unroll 1
    for (uint32_t bit = 1 << lane_bits; bit < lesser<uint32_t>(1 << team_bits, kWarp); bit *= 2)
      each<kVector>([&](int c) { sums[c] += __shfl_xor_sync(kAllLanes, sums[c], bit); });
    return crowded;
  }

  // Each lane reads one point, and then its group goes through those of its lanes.
  __device__ __forceinline__ void add_list(W (&sums)[kVector], const BoundedLevel& level,
                                           const uint32_t (&firsts)[4], const uint32_t (&ends)[4],
                                           uint32_t team_bits) const {
    const uint32_t lanes = 1 << lane_bits, rank = threadIdx.x & (lanes - 1),
                   leader = threadIdx.x % kWarp - rank;
    const uint32_t team = 1 << team_bits, group = (threadIdx.x & (team - 1)) >> lane_bits;
    const auto* sorted = static_cast<const BinnedPoint<W>*>(bins.sorted) + bins.first_of(plane);
#pragma unroll 1
    for (uint32_t item = (rank << (team_bits - lane_bits)) + group;; item += team) {
      const uint32_t listed = __ballot_sync(kAllLanes, item < ends[3]);
      if (!listed) return;
      int offset = -1;
      W weight = 0;
      if (item < ends[3]) {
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

template <class T, int kVector>
struct CellsShared {
  Work<T> parts[kDeformableWarps][kVector][kWarp];
  uint32_t
      crowded[kDeformableWarps];  // a bit for the first lane of each team that left its cell to the block
  LevelTable levels;
};

template <class T, int kVector>
__device__ __forceinline__ void write_cell(const Sampled& p, GradValueForm form, int64_t offset,
                                           Work<T> (&sums)[kVector]) {
  if (!form.wide) return store_channels(static_cast<T*>(p.grad_value) + offset, sums);
  Work<T>* to = static_cast<Work<T>*>(p.grad_value) + offset;
  if (form.accumulate) {
    const auto before = *reinterpret_cast<const Pack<Work<T>, kVector>*>(to);
    each<kVector>([&](int c) { sums[c] += before.at[c]; });
  }
  store_channels(to, sums);
}

// Each team sums a cell, and then the whole block sums those that are too crowded for a team. Blocks go from
// the last cell to the first, because the coarse levels, which take longest, usually come last.
template <class T, int kVector>
__global__ void __launch_bounds__(kDeformableThreads, kDeformableBlocks<T>)
    deformable_backward_cells(const Sampled p, const __grid_constant__ LevelSource levels, const Bins bins,
                              const Teams teams, const GradValueForm form) {
  using W = Work<T>;
  using Shared = CellsShared<T, kVector>;
  constexpr uint32_t kBlockBits = 8;
  static_assert(1 << kBlockBits == kDeformableThreads);
  ROIOPS_SHARED(Shared, shared);
  levels.fill(shared.levels, p.cells);
  uint32_t block;
  const Plane plane = teams.grid.plane(block);
  const uint32_t lanes = 1 << teams.lane_bits, team = 1 << teams.team_bits, channels = p.channels;
  const uint32_t lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, row_stride = p.heads * channels;
  const int last_cell = p.cells - 1 - block * (kDeformableThreads >> teams.team_bits);
#pragma unroll 1
  for (uint32_t first_channel = 0; first_channel < channels; first_channel += lanes * kVector) {
    const uint32_t channel = first_channel + (lane & (lanes - 1)) * kVector;
    const T* grads = in_register(static_cast<const T*>(p.out) + dense_start(p, plane, p.queries) +
                                 lesser(channel, channels - kVector));
    const CellSum<T, kVector> sum{
        bins, shared.levels, levels.count, plane.index, row_stride, uint32_t(teams.lane_bits), grads};
    const auto write = [&](int cell, W(&sums)[kVector]) {
      if (channel < channels)
        write_cell<T>(p, form, dense_start(p, plane, p.cells) + (cell * row_stride + channel), sums);
    };
    {
      const int cell = last_cell - (threadIdx.x >> teams.team_bits);
      W sums[kVector] = {};
      const bool crowded = sum.add(sums, cell, teams.team_bits, tuning::kCellMaxPointsPerLane * team);
      if (cell >= 0 && !crowded && (lane & (team - 1)) < lanes) write(cell, sums);
      const uint32_t left = __ballot_sync(kAllLanes, crowded && (lane & (team - 1)) == 0);
      if (first_channel == 0 && lane == 0) shared.crowded[warp] = left;
    }
    __syncthreads();
    uint32_t owners = __ballot_sync(kAllLanes, lane < kDeformableWarps && shared.crowded[lane]);
#pragma unroll 1
    for (; owners; owners &= owners - 1) {
      const uint32_t owner = __ffs(owners) - 1;
#pragma unroll 1
      for (uint32_t left = shared.crowded[owner]; left; left &= left - 1) {
        const int cell = last_cell - ((owner * kWarp + __ffs(left) - 1) >> teams.team_bits);
        W sums[kVector] = {};
        sum.add(sums, cell, kBlockBits, UINT32_MAX);
        each<kVector>([&](int c) { shared.parts[warp][c][lane] = sums[c]; });
        __syncthreads();
        if (threadIdx.x < lanes) {
#pragma unroll 1
          for (int other = 1; other < kDeformableWarps; ++other)
            each<kVector>([&](int c) { sums[c] += shared.parts[other][c][lane]; });
          write(cell, sums);
        }
        __syncthreads();
      }
    }
  }
}

}  // namespace

Bins allocate_bins(const Sampled& p, int per_query, const Queue& queue, Zeroed& zeroed) {
  const int64_t planes = int64_t{p.images} * p.heads, points = p.queries * per_query;
  Bins bins{};
  bins.cells = p.cells, bins.slices = 1, bins.points = uint32_t(points);
  bins.per_query = Divisor::of(per_query);
  while (queue.ordered && bins.slices < tuning::kBinMaxSlices && int64_t{2} * bins.slices * p.cells <= points)
    bins.slices *= 2;
  const size_t point_bytes = with_work_type(p.dtype, [](auto w) { return sizeof(BinnedPoint<decltype(w)>); });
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
    Teams teams;
    teams.lane_bits = lane_bits_for(greater(p.channels / kVector, CellSum<T, kVector>::kBatch));
    const int64_t per_cell = int64_t{4} * bins.points / p.cells;
    teams.team_bits = greater(teams.lane_bits, lane_bits_for(per_cell / tuning::kCellPointsPerLane));
    teams.grid = PlaneGrid::of(p, p.cells, kDeformableThreads >> teams.team_bits);
    launch(deformable_backward_cells<T, kVector>, teams.grid.blocks, kDeformableThreads, stream, p, levels,
           bins, teams, form);
  });
}

}  // namespace roiops::cuda
