// What the tiled backward passes share. A block owns a tile of one image's gradient for one channel block. It
// adds the RoIs that reach the tile, in order, and writes the tile once, in the gradient's own dtype and
// layout. So there is no fill, no copy and no atomic on the gradient.
//
// pooling_plan.cuh gives each tile its RoIs, and splits a crowded tile into parts. The block of each part
// stores its sums, and whichever is last adds them up in order and writes the tile.
#pragma once

#include "cuda/pooling/pooling_plan.cuh"
#include "cuda/pooling/pooling_sums.cuh"
#include "cuda/unrolled.cuh"

namespace roiops::cuda {

ROIOPS_INLINE bool is_channel_last(const Level& level) {
  return level.channel_stride == 1 && level.column_stride != 1;
}

// Which of the blocks that share a tile's pairs this one is.
struct Share {
  uint32_t part, parts;
  uint32_t first;  // the place of part 0 in the tiling's `sums` and `arrivals`
};

// The cells and channels of the gradient that a block owns.
struct Tile {
  int level, image;
  Span channels;
  Window cells;
  uint32_t sets[kSetKinds];
  uint32_t bin;
  Share share;
  bool last;  // of its parts to finish
};

template <class Shape>
__device__ __forceinline__ Tile tile_at(const Pooling& p, const Tiling& tiling, uint32_t rest, uint32_t block,
                                        Share share) {
  const uint32_t bin = Shape::kPositionSensitive ? tiling.bins.divmod(block) : 0;
  const int channel = block * tiling.channels_per_block;
  uint32_t row = tiling.tiles.divmod(rest);
  int level = 0;
  while (level + 1 < p.level_count && row >= tiling.levels[level + 1].first_tile) ++level;
  const Tiling::OfLevel& shape = tiling.levels[level];
  row -= shape.first_tile;
  const uint32_t column = shape.across.divmod(row);
  const int top = row * shape.rows.value, left = column * shape.columns.value;
  return {level,
          static_cast<int>(rest),
          {channel, lesser(channel + tiling.channels_per_block, p.channels)},
          {{top, lesser<int>(top + shape.rows.value, p.levels[level].height)},
           {left, lesser<int>(left + shape.columns.value, p.levels[level].width)}},
          {(rest * p.level_count + level) % kWarp, row % kWarp, column % kWarp},
          bin,
          share,
          false};
}

// Returns a bit for each of 32 patches that may reach the tile.
__device__ __forceinline__ uint32_t patches_of(const Tiling& tiling, const Tile& tile, int word) {
  if (word >= tiling.words) return 0;
  uint32_t sets[kSetKinds];
#pragma unroll
  for (int kind = 0; kind < kSetKinds; ++kind)
    sets[kind] = load(tiling.sets + int64_t{kind * kWarp + tile.sets[kind]} * tiling.words + word);
  return sets[0] & sets[1] & sets[2];
}

// Puts the block's tile in `tile`, which is shared, and returns whether it has pairs to add. It has none if
// its slot is unused, or its tile is split or empty. An empty tile is filled with zeros here.
template <class T, class Shape>
__device__ __forceinline__ bool begin_tile(const Pooling& p, const Tiling& tiling, Tile& tile) {
  uint32_t index = blockIdx.x, pairs = 1, limit = UINT32_MAX;
  const uint32_t block = tiling.blocks_per_tile.divmod(index);
  Share share{0, 1, 0};
  // The busiest blocks start first: those of the slots, and then those of the coarse levels.
  if (index < tiling.slot_count) {
    const Slot slot = load(tiling.slots + index);
    if (index >= load(&tiling.plan->slots_used)) return false;
    share = {index - slot.first, slot.parts, slot.first * tiling.blocks_per_tile.value + block};
    index = slot.tile;
  } else {
    index = tiling.slot_count + tiling.tile_count - 1 - index;
    if (tiling.plan) pairs = load(tiling.loads + index);
    if (tiling.slot_count) limit = load(&tiling.plan->limit);
  }
  if (!tiling.plan && blockIdx.x == 0 && threadIdx.x < p.roi_count) checked_roi<Shape>(p, threadIdx.x);
  if (threadIdx.x == 0) tile = tile_at<Shape>(p, tiling, index, block, share);
  __syncthreads();
  if (pairs || Shape::kPositionSensitive) return pairs <= limit;
  const Level& level = p.levels[tile.level];
  const uint32_t channels = tile.channels.size(), columns = tile.cells.x.size();
  const int64_t step = in_register(level.row_stride);
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < channels * columns; i += blockDim.x) {
    const uint32_t inner = is_channel_last(level) ? channels : columns, high = i / inner,
                   low = i - high * inner;
    const uint32_t c = is_channel_last(level) ? low : high, x = is_channel_last(level) ? high : low;
    T* to = plane_of<T>(level, tile.image, tile.channels.begin + c) + tile.cells.y.begin * step +
            (tile.cells.x.begin + x) * level.column_stride;
#pragma unroll 4
    for (int y = tile.cells.y.size(); y; --y, to += step) *to = T{};
  }
  return false;
}

// Returns whether this block writes the tile. If the tile was split, that block's sums become those of all
// parts. sum(i) refers to one of the thread's `kCount` sums. The whole block must call it.
template <class W, int kThreads, int kCount, class Sum>
__device__ __forceinline__ bool add_up_parts(const Tiling& tiling, Tile& tile, Sum sum) {
  if (tile.share.parts == 1) return true;
  constexpr int kPack = 16 / sizeof(W), kPacks = kCount / kPack;
  static_assert(kCount % kPack == 0);
  const auto packs_of = [&](uint32_t part) {
    return cell_at(static_cast<Pack<W, kPack>*>(tiling.sums) + reread_thread_index(),
                   tile.share.first + part * tiling.blocks_per_tile.value, kThreads * kCount * sizeof(W));
  };
  Pack<W, kPack>* own = packs_of(tile.share.part);
  each<kPacks>([&](int i) {
    Pack<W, kPack> pack;
    each<kPack>([&](int k) { pack.at[k] = sum(i * kPack + k); });
    own[i * kThreads] = pack;
  });
  if (!arrives_last(tiling.arrivals + tile.share.first, tile.share.parts, tile.last)) return false;
  W totals[kCount] = {};
#pragma unroll 1
  for (uint32_t part = 0; part < tile.share.parts; ++part) {
    const Pack<W, kPack>* from = packs_of(part);
    Pack<W, kPack> packs[kPacks];
    each<kPacks>([&](int i) { packs[i] = from[i * kThreads]; });
    each<kCount>([&](int i) { totals[i] += packs[i / kPack].at[i % kPack]; });
  }
  each<kCount>([&](int i) { sum(i) = totals[i]; });
  return true;
}

template <class T>
bool tiles_are_faster(const Pooling& p, const tuning::TileMinimums& least) {
  if (sizeof(T) == 2 && bins_per_cell(p) < tuning::kSparse16BitBinsPerCell)
    return p.channels >= least.channels_16_bit;
  return p.channels >= least.channels && p.bins_y * p.bins_x >= least.bins &&
         bins_per_cell(p) >= least.bins_per_cell;
}

// Makes the plan, and launches `kernel` on every tile and slot.
template <class Op, class SidesOf, class Extra>
void backward_by_tiles(void (*kernel)(Pooling, Tiling, Extra), const Pooling& p, const Op& op,
                       const TileDesign& design, SidesOf sides_of, const Queue& queue, Extra extra) {
  const Tiling tiling = plan_tiles(p, op, design, sides_of, queue);
  launch(kernel, (int64_t{tiling.tile_count} + tiling.slot_count) * tiling.blocks_per_tile.value,
         design.threads, queue.stream, p, tiling, extra);
}

// Lists a tile's RoI-tile pairs, up to 128 at a time. Four warps do the listing.
constexpr int kListWarps = 4, kListLength = kListWarps * kWarp;

template <class RoiTilePair>
struct PairList {
  RoiTilePair pairs[kListLength];
  uint32_t members[kListLength];  // a word of the tile's patches each
  int ends[kListLength];          // how many of them are in the words up to this one
  int counts[kListWarps];
  uint8_t wanted[kListLength];
  Span ranks;  // which of the members are this block's
  struct {
    int word, rank;
  } next;  // where the listing goes on, kept here to leave its registers to the pairs

  __device__ __forceinline__ const RoiTilePair& operator[](int i) const { return pairs[wanted[i]]; }
};

// Returns what the listing warps before this thread's counted, and puts the count of all in `total`. It is a
// barrier.
template <class RoiTilePair>
__device__ __forceinline__ int add_up(PairList<RoiTilePair>& list, uint32_t thread, int count, int& total) {
  const int warp = thread / kWarp;
  if (warp < kListWarps && thread % kWarp == kWarp - 1) list.counts[warp] = count;
  __syncthreads();
  int before = total = 0;
#pragma unroll
  for (int w = 0; w < kListWarps; ++w) before += w < warp ? list.counts[w] : 0, total += list.counts[w];
  return before;
}

// Notes the tile's patches among the 4096 from `first_word` on. The whole block must call it.
template <class RoiTilePair>
__device__ __forceinline__ void list_members(const Tiling& tiling, const Tile& tile, int first_word,
                                             PairList<RoiTilePair>& list) {
  const uint32_t thread = reread_thread_index();
  const uint32_t members = thread < kListLength ? patches_of(tiling, tile, first_word + thread) : 0;
  int end = __popc(members), total;
  if (thread < kListLength) end = warp_inclusive_sum(end, thread % kWarp);
  end += add_up(list, thread, end, total);
  if (thread < kListLength) list.members[thread] = members, list.ends[thread] = end;
  if (thread == 0) {
    const auto start_of = [&](uint32_t part) { return static_cast<int>(part * total / tile.share.parts); };
    list.ranks = {start_of(tile.share.part), start_of(tile.share.part + 1)};
  }
  __syncthreads();
}

// Which of those 4096 is the tile's patch number `rank`.
template <class RoiTilePair>
__device__ __forceinline__ int member_at(const PairList<RoiTilePair>& list, int rank) {
  int word = 0, bit = 0;
#pragma unroll
  for (int half = kListLength / 2; half; half /= 2) word += list.ends[word + half - 1] <= rank ? half : 0;
  rank -= word ? list.ends[word - 1] : 0;
#pragma unroll
  for (int half = kWarp / 2; half; half /= 2)
    bit += __popc(list.members[word] & ((1u << (bit + half)) - 1)) <= rank ? half : 0;
  return word * kWarp + bit;
}

// describe(index, roi, bins, pair) fills in a RoI-tile pair, and returns false if those bins miss the tile.
// Then all threads call consume(count) on the pairs, which are in order of RoI and patch. The whole block
// must call this. A barrier comes before the first call of `consume`, and after each.
template <class Shape, class RoiTilePair, class Describe, class Consume>
__device__ __forceinline__ void for_each_batch_of_pairs(const Pooling& p, const Tiling& tiling,
                                                        const Tile& tile, PairList<RoiTilePair>& list,
                                                        Describe describe, Consume consume) {
  const auto end = [&] { return tiling.plan ? list.ranks.end : static_cast<int>(tiling.patch_count); };
  for (int first_word = 0; first_word < tiling.words; first_word += kListLength) {
    if (tiling.plan) list_members(tiling, tile, first_word, list);
    for (int first = tiling.plan ? list.ranks.begin : 0; first < end();) {
      const uint32_t thread = reread_thread_index();
      const int rank = first + thread;
      bool wanted = thread < kListLength && rank < end();
      if (wanted) {
        uint32_t index = tiling.plan ? first_word * kWarp + member_at(list, rank) : rank;
        const uint32_t patch = tiling.patches.count.divmod(index);
        const auto roi = Shape::read(p, index);
        wanted = roi.usable() && roi.image == tile.image && roi.level == tile.level &&
                 describe(index, roi, tiling.patches.bins(p, patch), list.pairs[thread]);
      }
      const uint32_t votes = __ballot_sync(kAllLanes, wanted);
      int count;
      const int before = add_up(list, thread, __popc(votes), count);
      if (wanted) list.wanted[before + __popc(votes & ((1u << thread % kWarp) - 1))] = thread;
      if (thread == 0) list.next = {first_word, first + kListLength};
      __syncthreads();
      if (count) consume(count), __syncthreads();
      first_word = list.next.word, first = list.next.rank;
    }
  }
}

}  // namespace roiops::cuda
