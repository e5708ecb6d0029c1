// The plan of a tiled backward pass: which RoIs each tile has, and how many blocks share them. RoIs are taken
// a patch of bins at a time, and a "RoI-tile pair" is a patch with a tile that it reaches.
//
// Training piles RoIs on a few objects, and a block adds its pairs one by one, so the busiest tile would set
// the kernel's time. pooling_backward_plan therefore counts each tile's pairs, and splits the tiles that have
// more than a limit into parts. A part has blocks of its own, and a slot of scratch for their sums. The host
// fixes the number of slots from the shapes alone, so it waits for nothing. If they would run out, the limit
// rises until they do not. The parts depend only on the counts, so the sums are the same in every run.
#pragma once

#include <utility>

#include "cuda/pooling/pooling.cuh"
#include "cuda/scratch.cuh"

namespace roiops::cuda {

// So that a tile need not look at every patch, they are sorted into sets, kept as a bit for each patch: those
// on a map, those that reach a row of tiles, and those that reach a column. A tile looks at the patches that
// are in all three of its sets. Maps, rows and columns share 32 sets each, so memory stays linear.
constexpr int kSetKinds = 3, kPlanThreads = 256;

struct Plan {
  unsigned long long pairs;
  uint32_t limit;  // a tile with more pairs is split
  uint32_t slots_used, arrivals;
};

// The parts of a tile have consecutive slots.
struct alignas(16) Slot {
  uint32_t tile, first, parts;
};

struct Tiling {
  struct OfLevel {
    Divisor rows, columns;  // of one tile
    Divisor across, width;
    uint32_t first_tile;
  } levels[kMaxLevels];
  Divisor tiles;            // of one image
  Divisor blocks_per_tile;  // one for each channel block and each of `bins`
  Divisor bins;             // a block of a position-sensitive op takes the channels of one bin
  int channels_per_block;
  Patches patches;
  uint32_t patch_count, tile_count, slot_count;  // of the whole call
  int words;
  // These are null in a call so small that every tile looks at every patch.
  Plan* plan;
  uint32_t* loads;  // each tile's number of pairs
  Slot* slots;
  uint32_t* arrivals;  // [slot][block]: in a tile's first slot, how many parts have stored their sums
  uint32_t* sets;      // [kind][set][words]
  void* sums;          // [slot][block][sums of a block]
};

// Returns whether this block is the last of `count` to get here, and then it sees all that the others wrote
// before. `last` is in shared memory. The whole block must call it.
__device__ __forceinline__ bool arrives_last(uint32_t* arrivals, uint32_t count, bool& last) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(arrivals, 1u) == count - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}

// Returns a bit for the set of each of these rows or columns of tiles.
__device__ __forceinline__ uint32_t sets_of(Span tiles) {
  const uint64_t run = ((uint64_t{1} << lesser(tiles.size(), kWarp)) - 1) << tiles.begin % kWarp;
  return static_cast<uint32_t>(run | run >> kWarp);
}

// A thread enters its patch in the sets and in the tiles' loads. The whole warp must call it.
template <class Op>
__device__ __forceinline__ void enter_patch(const Pooling& p, const Tiling& tiling, const Op& op) {
  const uint32_t lane = threadIdx.x % kWarp, word = static_cast<uint32_t>(flat_thread() / kWarp);
  uint32_t index = static_cast<uint32_t>(flat_thread()), sets[kSetKinds] = {};
  unsigned long long pairs = 0;
  if (index < tiling.patch_count) {
    const Window bins = tiling.patches.bins(p, tiling.patches.count.divmod(index));
    const auto roi = checked_roi<Op>(p, index);
    if (const Window cells = roi.usable() ? op.reach(p, roi, bins) : Window{}; !cells.empty()) {
      const Tiling::OfLevel& shape = tiling.levels[roi.level];
      const auto tiles_of = [](Span span, Divisor side) {
        return Span{static_cast<int>(side.quotient(span.begin)),
                    static_cast<int>(side.quotient(span.end - 1)) + 1};
      };
      const Window tiles{tiles_of(cells.y, shape.rows), tiles_of(cells.x, shape.columns)};
      sets[0] = 1u << (roi.image * p.level_count + roi.level) % kWarp;
      sets[1] = sets_of(tiles.y), sets[2] = sets_of(tiles.x);
      pairs = tiles.cells();
      uint32_t* loads = tiling.loads + roi.image * tiling.tiles.value + shape.first_tile;
#pragma unroll 1
      for (int y = tiles.y.begin; y < tiles.y.end; ++y) {
#pragma unroll 1
        for (int x = tiles.x.begin; x < tiles.x.end; ++x) atomicAdd(loads + y * shape.across.value + x, 1u);
      }
    }
  }
  if (word >= tiling.words) return;
  // Five exchanges transpose the warp's 32x32 bits, which leaves lane i with the members of set i.
#pragma unroll
  for (int kind = 0; kind < kSetKinds; ++kind) {
    uint32_t bits = sets[kind], low = 0xffff;
#pragma unroll
    for (int half = kWarp / 2; half; half /= 2, low ^= low << half) {
      const uint32_t other = __shfl_xor_sync(kAllLanes, bits, half);
      bits = lane & half ? (bits & ~low) | (other >> half & low) : (bits & low) | (other << half & ~low);
    }
    tiling.sets[int64_t{kind * kWarp + lane} * tiling.words + word] = bits;
  }
  pairs = warp_inclusive_sum(pairs);
  if (lane == kWarp - 1) atomicAdd(&tiling.plan->pairs, pairs);
}

struct PlanShared {
  uint32_t slots_used;
  bool last;
};

// One block finds a limit at which the split tiles fit in the slots, and hands those out. Which slots a tile
// gets may differ between runs, but its parts do not.
__device__ __forceinline__ void split_tiles(const Tiling& tiling, uint32_t min_pairs, PlanShared& shared) {
  // Blocks with this many pairs already outnumber the slots by half, so smaller ones would balance no better.
  const float enough = static_cast<float>(tiling.plan->pairs) / (1.5f * tiling.slot_count);
  for (uint32_t limit = greater(min_pairs, static_cast<uint32_t>(lesser(enough, 0x1p31f)));;
       limit += limit / 8) {
    if (threadIdx.x == 0) shared.slots_used = 0;
    __syncthreads();
    for (uint32_t tile = threadIdx.x; tile < tiling.tile_count; tile += kPlanThreads) {
      const uint32_t pairs = tiling.loads[tile];
      if (pairs <= limit) continue;
      // One block adds up the parts, each in about half the time of a pair, so more than this would be
      // slower.
      const uint32_t parts = lesser(ceil_div(pairs, limit), static_cast<uint32_t>(sqrtf(2.0f * pairs)));
      const uint32_t first = atomicAdd(&shared.slots_used, parts);
#pragma unroll 1
      for (uint32_t slot = first; slot < lesser(first + parts, tiling.slot_count); ++slot)
        tiling.slots[slot] = {tile, first, parts};
    }
    __syncthreads();
    if (shared.slots_used <= tiling.slot_count) {
      if (threadIdx.x == 0) tiling.plan->limit = limit, tiling.plan->slots_used = shared.slots_used;
      return;
    }
    __syncthreads();
  }
}

// The op's `reach` gives the cells that some bins of a RoI may read. A lone block clears `zeroed` itself.
template <class Op>
__global__ void __launch_bounds__(kPlanThreads, 1)
    pooling_backward_plan(const __grid_constant__ Pooling p, const __grid_constant__ Tiling tiling,
                          const Op op, const Zeroed zeroed, const uint32_t min_pairs) {
  ROIOPS_SHARED(PlanShared, shared);
  if (gridDim.x == 1) {
    zeroed.clear();
    __syncthreads();
  }
  enter_patch(p, tiling, op);
  if (tiling.slot_count && arrives_last(&tiling.plan->arrivals, gridDim.x, shared.last))
    split_tiles(tiling, min_pairs, shared);
}

// What the plan needs to know of a tiled kernel.
struct TileDesign {
  int threads, channels_per_block;
  int sums_per_block;
  int min_pairs;  // a tile with no more is never split
  Patches patches;
};

// Cuts the levels into tiles of sides_of(level), and launches the kernel that makes the plan.
template <class Op, class SidesOf>
Tiling plan_tiles(const Pooling& p, const Op& op, const TileDesign& design, SidesOf sides_of,
                  const Queue& queue) {
  Tiling tiling{};
  int64_t tiles = 0;
  for (int i = 0; i < p.level_count; ++i) {
    const auto [rows, columns] = sides_of(p.levels[i]);
    const int across = ceil_div(p.levels[i].width, columns);
    tiling.levels[i] = {Divisor::of(rows), Divisor::of(columns), Divisor::of(across),
                        Divisor::of(p.levels[i].width), static_cast<uint32_t>(tiles)};
    tiles += int64_t{across} * ceil_div(p.levels[i].height, rows);
  }
  const int64_t bins = Op::kPositionSensitive ? p.bins_y * p.bins_x : 1,
                blocks_per_tile = bins * ceil_div(p.channels, design.channels_per_block),
                patches = p.roi_count * design.patches.count.value;
  if (greater(patches, tiles * p.images) > INT32_MAX)
    refuse("the backward pass has more than 2^31 - 1 tiles, or patches of bins");
  tiling.tiles = Divisor::of(tiles), tiling.tile_count = tiles * p.images;
  tiling.bins = Divisor::of(bins), tiling.blocks_per_tile = Divisor::of(blocks_per_tile);
  tiling.channels_per_block = design.channels_per_block;
  tiling.patches = design.patches, tiling.patch_count = patches;
  tiling.words = static_cast<int>(ceil_div<int64_t>(patches, kWarp));
  const int64_t split_blocks = tuning::kSplitBlocksPerSm * device_attribute(cudaDevAttrMultiProcessorCount);
  const int min_pairs =
      design.min_pairs /
      (tiling.tile_count * blocks_per_tile < split_blocks ? tuning::kFinerSplitOfFewTiles : 1);
  const bool may_split = patches > tuning::kSplitMinGain * min_pairs,
             sparse = !Op::kPositionSensitive && bins_per_cell(p) < tuning::kSparseBinsPerCell;
  if (!may_split && !sparse && p.roi_count <= tuning::kMaxRoisWithoutPlan) return tiling;

  const int64_t slots =
      lesser(split_blocks / blocks_per_tile, lesser<int64_t>(tiling.tile_count, tuning::kTilesPerPatch) *
                                                 ceil_div<int64_t>(patches, min_pairs));
  tiling.slot_count = may_split && slots > 1 ? slots : 0;
  Zeroed zeroed;
  const auto lay_out = [&](void* memory) {
    Arena arena(memory);
    tiling.plan = arena.take<Plan>(1);
    tiling.loads = arena.take<uint32_t>(tiling.tile_count);
    tiling.slots = arena.take<Slot>(tiling.slot_count);
    tiling.arrivals = arena.take<uint32_t>(tiling.slot_count * blocks_per_tile);
    zeroed = arena.all_so_far();
    tiling.sets = arena.take<uint32_t>(int64_t{kSetKinds * kWarp} * tiling.words);
    return arena.bytes();
  };
  lay_out(queue.allocate(lay_out(nullptr)));
  const int64_t blocks = greater<int64_t>(ceil_div<int64_t>(patches, kPlanThreads), 1);
  if (blocks > 1) {
    check(cudaMemsetAsync(zeroed.words, 0, zeroed.count * sizeof(uint32_t),
                          static_cast<cudaStream_t>(queue.stream)));
  }
  launch(pooling_backward_plan<Op>, blocks, kPlanThreads, queue.stream, p, tiling, op, zeroed,
         static_cast<uint32_t>(min_pairs));
  if (tiling.slot_count)
    tiling.sums =
        queue.allocate(tiling.slot_count * blocks_per_tile * design.sums_per_block * sizeof(typename Op::W));
  return tiling;
}

}  // namespace roiops::cuda
