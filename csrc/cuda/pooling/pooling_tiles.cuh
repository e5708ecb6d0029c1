// What the tiled backward passes share. A block owns a tile of one image's gradient for one channel block. It
// adds the RoIs that reach the tile, in order, and writes the tile once, in the gradient's own dtype and
// layout. So there is no fill, no copy and no atomic in global memory.
//
// pooling_backward_tile_lists gives each tile its RoIs, as the intersection of three bit sets. Where a small
// map lies under many RoIs, several blocks share a tile, and pooling_backward_finish adds up their sums.
#pragma once

#include "cuda/pooling/pooling_sums.cuh"

namespace roiops::cuda {

// So that a tile need not look at every RoI, a first kernel sorts them into sets, kept as a bit for each RoI:
// those on a map, those that reach a row of tiles, and those that reach a column. A tile looks at the RoIs
// that are in all three of its sets. Maps, rows and columns share 32 sets each, so memory stays linear.
constexpr int kSetKinds = 3, kTileListThreads = kSetKinds * kWarp;

struct Tiling {
  struct OfLevel {
    Divisor rows, columns;  // of one tile
    Divisor across, width;
    uint32_t first_tile;
  } levels[kMaxLevels];
  Divisor channel_blocks, tiles;
  Divisor parts;  // how many blocks share a tile's RoIs. More than one write to `through_sums`.
  Divisor bins;   // a block of a position-sensitive op takes the channels of one bin
  int channels_per_block;
  Patches patches;
  uint32_t* sets;  // [kind][set][words], or null if every tile looks at every RoI
  int words;
  bool sparse;  // whether many tiles may be empty. There are sets then, and one part.
};

ROIOPS_INLINE bool is_channel_last(const Level& level) {
  return level.channel_stride == 1 && level.column_stride != 1;
}

// The part of the gradient that a block owns.
struct Tile {
  int level, image, part;
  Span channels;
  Window cells;
  uint32_t sets[kSetKinds];
  uint32_t bin;
};

template <class Shape>
__device__ __forceinline__ Tile own_tile(const Pooling& p, const Tiling& tiling) {
  // Coarse levels have the most RoIs on each tile, so they start first.
  uint32_t rest = gridDim.x - 1 - blockIdx.x;
  const uint32_t bin = Shape::kPositionSensitive ? tiling.bins.divmod(rest) : 0;
  const int channel = tiling.channel_blocks.divmod(rest) * tiling.channels_per_block;
  const int part = tiling.parts.divmod(rest);
  uint32_t row = tiling.tiles.divmod(rest);
  int level = 0;
  while (level + 1 < p.level_count && row >= tiling.levels[level + 1].first_tile) ++level;
  const Tiling::OfLevel& shape = tiling.levels[level];
  row -= shape.first_tile;
  const uint32_t column = shape.across.divmod(row);
  const int top = row * shape.rows.value, left = column * shape.columns.value;
  return {level,
          static_cast<int>(rest),
          part,
          {channel, lesser(channel + tiling.channels_per_block, p.channels)},
          {{top, lesser<int>(top + shape.rows.value, p.levels[level].height)},
           {left, lesser<int>(left + shape.columns.value, p.levels[level].width)}},
          {(rest * p.level_count + level) % kWarp, row % kWarp, column % kWarp},
          bin};
}

// Calls write(plane) with where the tile's first channel goes, in the type that it has there.
template <class T, class Write>
__device__ __forceinline__ void with_destination(const Pooling& p, const Tiling& tiling, const Tile& tile,
                                                 Write write) {
  const Level& level = p.levels[tile.level];
  if (std::is_same_v<T, Work<T>> || tiling.parts.value > 1) {
    write(plane_of<Work<T>>(level, tile.part * p.images + tile.image, tile.channels.begin));
  } else {
    write(plane_of<T>(level, tile.image, tile.channels.begin));
  }
}

// Returns a bit for each of 32 RoIs that may reach the tile.
__device__ __forceinline__ uint32_t rois_of(const Tiling& tiling, const Tile& tile, int word) {
  if (word >= tiling.words) return 0;
  uint32_t sets[kSetKinds];
#pragma unroll
  for (int kind = 0; kind < kSetKinds; ++kind)
    sets[kind] = load(tiling.sets + int64_t{kind * kWarp + tile.sets[kind]} * tiling.words + word);
  return sets[0] & sets[1] & sets[2];
}

// Most of a large map may be out of every RoI's reach. Each warp sees that for itself, and writes zeros
// without a barrier. Otherwise this puts the block's tile in `shared`, and returns true after a barrier.
template <class T, class Shape>
__device__ __forceinline__ bool begin_tile(const Pooling& p, const Tiling& tiling, Tile& shared) {
  if (Shape::kPositionSensitive || !tiling.sparse) {
    if (!tiling.sets && blockIdx.x == 0 && threadIdx.x < p.roi_count) checked_roi<Shape>(p, threadIdx.x);
    if (threadIdx.x == 0) shared = own_tile<Shape>(p, tiling);
    __syncthreads();
    return true;
  }
  const Tile tile = own_tile<Shape>(p, tiling);
  uint32_t members = 0;
  for (int word = threadIdx.x % kWarp; word < tiling.words; word += kWarp)
    members |= rois_of(tiling, tile, word);
  if (__any_sync(kAllLanes, members)) {
    if (threadIdx.x == 0) shared = tile;
    __syncthreads();
    return true;
  }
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

// Returns a bit for the set of each row or column of tiles that a RoI may reach. It errs on the wide side: no
// op reaches more than two cells, plus rounding, beyond a RoI's ends.
template <class W>
__device__ __forceinline__ uint32_t sets_between(W from, W to, int size, Divisor side) {
  const W low = lesser(from, to), high = greater(from, to);
  const W margin = 2 + (fabs(low) + fabs(high)) * W(1e-6);
  const uint32_t first = side.quotient(static_cast<int>(clamp(low - margin, W(0), W(size))));
  const uint32_t more = side.quotient(static_cast<int>(clamp(high + margin, W(0), W(size)))) - first;
  const uint64_t run = ((uint64_t{2} << lesser<uint32_t>(more, kWarp - 1)) - 1) << first % kWarp;
  return static_cast<uint32_t>(run | run >> kWarp);
}

// A block takes 32 RoIs, and a warp one kind of set.
template <class Shape>
__global__ void __launch_bounds__(kTileListThreads)
    pooling_backward_tile_lists(const __grid_constant__ Pooling p, const __grid_constant__ Tiling tiling) {
  const int lane = threadIdx.x % kWarp, kind = threadIdx.x / kWarp;
  const int64_t index = int64_t{blockIdx.x} * kWarp + lane;
  uint32_t sets = 0;
  if (index < p.roi_count) {
    const auto roi = checked_roi<Shape>(p, index);
    const auto box = Shape::bounds(roi);
    const Level& level = p.levels[roi.level];
    sets = !roi.usable() ? 0
           : kind == 0   ? 1u << (roi.image * p.level_count + roi.level) % kWarp
           : kind == 1   ? sets_between(box.y1, box.y2, level.height, tiling.levels[roi.level].rows)
                         : sets_between(box.x1, box.x2, level.width, tiling.levels[roi.level].columns);
  }
  uint32_t members = 0;
#pragma unroll
  for (int set = 0; set < kWarp; ++set) {
    const uint32_t votes = __ballot_sync(kAllLanes, sets >> set & 1);
    if (set == lane) members = votes;
  }
  tiling.sets[int64_t{threadIdx.x} * tiling.words + blockIdx.x] = members;
}

template <class T>
bool tiles_are_faster(const Pooling& p, const tuning::TileMinimums& least) {
  if (sizeof(T) == 2 && bins_per_cell(p) < tuning::kSparse16BitBinsPerCell)
    return p.channels >= least.channels_16_bit;
  return p.channels >= least.channels && p.bins_y * p.bins_x >= least.bins &&
         bins_per_cell(p) >= least.bins_per_cell;
}

// Cuts the levels into tiles of sides_of(level), builds the tile lists, and launches `kernel` on every tile.
template <class T, class Shape, class SidesOf, class... Extra>
void backward_by_tiles(void (*kernel)(Pooling, Tiling, Extra...), int threads, int channels_per_block,
                       Patches patches, SidesOf sides_of, const Pooling& p, const Allocate& allocate,
                       Stream stream, Extra... extra) {
  Tiling tiling{};
  int64_t tiles = 0;
  for (int i = 0; i < p.level_count; ++i) {
    const auto [rows, columns] = sides_of(p.levels[i]);
    const int across = ceil_div(p.levels[i].width, columns);
    tiling.levels[i] = {Divisor::of(rows), Divisor::of(columns), Divisor::of(across),
                        Divisor::of(p.levels[i].width), static_cast<uint32_t>(tiles)};
    tiles += int64_t{across} * ceil_div(p.levels[i].height, rows);
  }
  tiling.channel_blocks = Divisor::of(ceil_div(p.channels, channels_per_block));
  tiling.bins = Divisor::of(Shape::kPositionSensitive ? p.bins_y * p.bins_x : 1);
  tiling.tiles = Divisor::of(tiles);
  tiling.channels_per_block = channels_per_block;
  tiling.patches = patches;
  tiling.words = static_cast<int>(ceil_div<int64_t>(p.roi_count, kWarp));
  tiling.sparse = !Shape::kPositionSensitive && bins_per_cell(p) < tuning::kSparseBinsPerCell;
  if (tiling.sparse || p.roi_count > tuning::kMaxRoisWithoutTileLists) {
    tiling.sets = static_cast<uint32_t*>(allocate(sizeof(uint32_t) * kTileListThreads * tiling.words));
    launch(pooling_backward_tile_lists<Shape>, tiling.words, kTileListThreads, stream, p, tiling);
  }
  // A small map under many RoIs has too few tiles to fill a GPU, so several blocks share each. Their sums
  // take no more memory than the pooled gradient has elements.
  const int64_t blocks = tiles * p.images * tiling.channel_blocks.value * tiling.bins.value;
  const int parts = static_cast<int>(clamp<double>(
      Shape::kPositionSensitive ? 1 : bins_per_cell(p), 1,
      ceil_div<int64_t>(tuning::kTileBlocksPerSm * device_attribute(cudaDevAttrMultiProcessorCount),
                        blocks)));
  tiling.parts = Divisor::of(parts);
  const auto run = [&](const Pooling& sums) {
    launch(kernel, blocks * parts, threads, stream, sums, tiling, extra...);
  };
  parts == 1 ? run(p) : through_sums<T>(p, parts, allocate, stream, run);
}

// Lists a tile's RoI-tile pairs, up to 128 at a time. Each pair covers one patch of one RoI's bins. Four
// warps do the listing.
constexpr int kListWarps = 4, kListLength = kListWarps * kWarp;

template <class RoiTilePair>
struct PairList {
  RoiTilePair pairs[kListLength];
  uint32_t members[kListLength];  // a word of the tile's RoIs each
  int ends[kListLength];          // how many of them are in the words up to this one
  int counts[kListWarps];
  uint8_t wanted[kListLength];
  struct {
    int word;
    uint32_t roi, patch;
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

// Notes the tile's RoIs among the 4096 from `first_word` on. The whole block must call it.
template <class RoiTilePair>
__device__ __forceinline__ void list_members(const Tiling& tiling, const Tile& tile, int first_word,
                                             PairList<RoiTilePair>& list) {
  const uint32_t thread = reread_thread_index();
  const uint32_t members = thread < kListLength ? rois_of(tiling, tile, first_word + thread) : 0;
  int end = __popc(members), total;
  if (thread < kListLength) end = warp_inclusive_sum(end, thread % kWarp);
  end += add_up(list, thread, end, total);
  if (thread < kListLength) list.members[thread] = members, list.ends[thread] = end;
  __syncthreads();
}

// Which of those 4096 is the tile's RoI number `rank`.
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
// must call this.
template <class Shape, class RoiTilePair, class Describe, class Consume>
__device__ __forceinline__ void for_each_batch_of_pairs(const Pooling& p, const Tiling& tiling,
                                                        const Tile& tile, PairList<RoiTilePair>& list,
                                                        Describe describe, Consume consume) {
  const auto start_of = [&](int part) {
    return tiling.parts.quotient(part *
                                 (tiling.sets ? list.ends[kListLength - 1] : static_cast<int>(p.roi_count)));
  };
  for (int first_word = 0; first_word < tiling.words; first_word += kListLength) {
    if (tiling.sets) list_members(tiling, tile, first_word, list);
    for (uint32_t first_roi = start_of(tile.part), first_patch = 0; first_roi < start_of(tile.part + 1);) {
      const uint32_t thread = reread_thread_index();
      uint32_t rank = first_patch + thread;
      const uint32_t patch = tiling.patches.count.divmod(rank);
      rank += first_roi;
      bool wanted = thread < kListLength && rank < start_of(tile.part + 1);
      if (wanted) {
        const int index = tiling.sets ? first_word * kWarp + member_at(list, rank) : rank;
        const auto roi = Shape::read(p, index);
        wanted = roi.usable() && roi.image == tile.image && roi.level == tile.level &&
                 describe(index, roi, tiling.patches.bins(p, patch), list.pairs[thread]);
      }
      const uint32_t votes = __ballot_sync(kAllLanes, wanted);
      int count;
      const int before = add_up(list, thread, __popc(votes), count);
      if (wanted) list.wanted[before + __popc(votes & ((1u << thread % kWarp) - 1))] = thread;
      uint32_t done = first_patch + kListLength;
      first_patch = tiling.patches.count.divmod(done);
      if (thread == 0) list.next = {first_word, first_roi + done, first_patch};
      __syncthreads();
      if (count) consume(count), __syncthreads();
      first_word = list.next.word, first_roi = list.next.roi, first_patch = list.next.patch;
    }
  }
}

}  // namespace roiops::cuda
