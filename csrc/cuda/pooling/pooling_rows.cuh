// How a warp pools one row of bins, for any op whose bins are separable: a bin reads every pairing of its
// taps down and its taps across. `Partial` is the op's accumulator. Each lane ends with one bin in a few
// neighbouring channels, which it hands to emit(column, results).
#pragma once

#include "cuda/pooling/pooling.cuh"

namespace roiops::cuda {

template <class W>
struct alignas(2 * sizeof(W)) Tap {
  uint32_t cell;  // a column, or the first cell of a row
  W weight;
};

constexpr int kTapsAtOnce = kWarp / kPatchSide, kMaxTaps = 32;

// One axis of a patch.
template <class W>
struct TapTable {
  // The extra entries move each bin's taps to other banks.
  alignas(16) Tap<W> of_bin[kPatchSide][kMaxTaps + kTapsAtOnce];
  alignas(16) int counts[kPatchSide];
  int padded_count;  // every bin has this many: after its own, the last again with weight 0
  int wide;          // whether a bin has kTapsAtOnce or more
};

// The whole warp must call it. Returns false if a bin has too many taps.
template <class W, class Op>
__device__ __forceinline__ bool list_taps(const Pooling& p, const Op& op, const Roi<W>& roi, bool across,
                                          Span bins, TapTable<W>& table) {
  const int lane = threadIdx.x % kWarp, slot = lane / kTapsAtOnce;
  const auto taps = op.taps(p, roi, across, lesser(bins.begin + slot, bins.end - 1));
  const uint32_t step = across ? 1 : p.levels[roi.level].width;
  int first = 0;
  do {
    const int index = first + lane % kTapsAtOnce;
    const Tap<W> tap = taps.count > 0 ? taps.at(lesser(index, taps.count - 1)) : Tap<W>{};
    table.of_bin[slot][index] = {tap.cell * step, index < taps.count ? tap.weight : 0};
    first += kTapsAtOnce;
  } while (first <= kMaxTaps && __any_sync(kAllLanes, first < taps.count));
  const bool wide = __any_sync(kAllLanes, taps.count >= kTapsAtOnce);
  if (lane % kTapsAtOnce == 0) table.counts[slot] = taps.count;
  if (lane == 0) table.padded_count = first, table.wide = wide;
  return first <= kMaxTaps;
}

// One row of a patch's bins, with the first of the channels that a warp takes at once.
template <class T>
struct BinRow {
  const T* plane;
  const Level& level;
  int channels;  // from that one to the last that there is
  int bins;
  const Tap<Work<T>>* down;
  int rows;  // of taps
  const TapTable<Work<T>>& across;
};

// Layout::kLanes lanes share a bin, and each reads all of its taps through a Layout of its own.
template <class Partial, class Layout, class T, class W, class Emit>
__device__ __forceinline__ void pool_by_bin(const BinRow<T>& row, W& probe, Emit emit) {
  constexpr int kChannels = Layout::kChannels, kBins = kWarp / Layout::kLanes;
  const int lane = threadIdx.x % kWarp, channel = lane % Layout::kLanes * kChannels;
  if (channel >= row.channels) return;
  const Layout read(row.plane + channel * row.level.channel_stride, row.level, row.channels - channel);
#pragma unroll 1
  for (int first_bin = 0; first_bin < row.bins; first_bin += kBins) {
    const int bin = first_bin + lane / Layout::kLanes;
    const Tap<W>* taps = row.across.of_bin[bin];
    int count = 0;  // the same for the whole warp
#pragma unroll
    for (int i = 0; i < kBins; ++i) count = greater(count, row.across.counts[first_bin + i]);
    Partial results[kChannels];
#pragma unroll
    for (Partial& result : results) result = Partial::before(row.down[0].cell + taps[0].cell);
    // Cells are visited in row order. A bin of one run keeps its taps in registers for all rows.
    const int step = count <= 4 ? row.rows : 1;
#pragma unroll 1
    for (int top = 0; top < row.rows; top += step) {
      in_runs(count, [&](int first, auto run) {
        constexpr int kRun = decltype(run)::value;
        Tap<W> x[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) x[i] = taps[first + i];
#pragma unroll 1
        for (int r = top; r < top + step; ++r) {
          const Tap<W> y = row.down[r];
          Pack<T, kChannels> values[kRun];
#pragma unroll
          for (int i = 0; i < kRun; ++i) values[i] = read(y.cell + x[i].cell);
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            const Tap<W> tap{y.cell + x[i].cell, y.weight * x[i].weight};
#pragma unroll
            for (int c = 0; c < kChannels; ++c) results[c].add(widen(values[i].at[c]), tap, probe);
          }
        }
      });
    }
    if (bin < row.bins) emit(bin, results);
  }
}

// Reads maps whose channels are adjacent. A lane loads 16 bytes of them, and half a warp two cache lines.
template <class T>
struct ChannelLast {
  static constexpr int kChannels = 16 / sizeof(T), kLanes = 16, kChannelsPerBlock = kChannels * kLanes;
  const Pack<T, kChannels>* first;
  uint32_t cell_bytes;

  static bool reads(const Pooling& p) {
    bool packs = p.channels % kChannels == 0;
    for (int i = 0; i < p.level_count; ++i) {
      const Level& level = p.levels[i];
      packs = packs && level.channel_stride == 1 && reinterpret_cast<uintptr_t>(level.data) % 16 == 0 &&
              (level.image_stride | level.column_stride) % kChannels == 0;
    }
    return packs;
  }

  __device__ __forceinline__ ChannelLast(const T* plane, const Level& level, int)
      : first(in_register(reinterpret_cast<const Pack<T, kChannels>*>(plane))),
        cell_bytes(cell_bytes_of<T>(level)) {}

  __device__ __forceinline__ Pack<T, kChannels> operator()(uint32_t cell) const {
    return load(cell_at(first, cell, cell_bytes));
  }

  template <class Partial, class W, class Emit>
  __device__ __forceinline__ static void pool(const BinRow<T>& row, W& probe, Emit emit) {
    pool_by_bin<Partial, ChannelLast>(row, probe, emit);
  }
};

// Reads any other layout, and is fastest on contiguous rows. Four lanes share a bin.
template <class T>
struct Planar {
  static constexpr int kChannels = 4, kLanes = kTapsAtOnce, kChannelsPerBlock = 2 * kChannels * kLanes;
  const T* planes[kChannels];
  uint32_t cell_bytes;

  static bool reads(const Pooling& p) {
    bool near = true;
    for (int i = 0; i < p.level_count; ++i)
      near = near && p.levels[i].channel_stride * sizeof(T) <= UINT32_MAX;
    return near;
  }

  // Past the last channel it reads that one again.
  __device__ __forceinline__ Planar(const T* plane, const Level& level, int channels, int first = 0,
                                    int step = 1)
      : cell_bytes(cell_bytes_of<T>(level)) {
    const uint32_t channel_bytes = static_cast<uint32_t>(level.channel_stride * sizeof(T));
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      planes[c] = cell_at(plane, lesser(first + c * step, channels - 1), channel_bytes);
  }

  __device__ __forceinline__ Pack<T, kChannels> operator()(uint32_t cell) const {
    Pack<T, kChannels> values;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) values.at[c] = load(cell_at(planes[c], cell, cell_bytes));
    return values;
  }

  // Lanes `distance` apart hold parts of the same two results, and each ends with one of them whole.
  template <class Partial>
  __device__ __forceinline__ static Partial trade(Partial first, Partial second, int distance) {
    swap_if(threadIdx.x & distance, first, second);
    first.merge(second.from_lane(distance));
    return first;
  }

  // In a wide bin each lane takes one tap across, so that a load is one run of one row of the map. It reduces
  // that column for a channel of each of the four lanes, and they then trade.
  template <class Partial, class W, class Emit>
  __device__ __forceinline__ static void pool(const BinRow<T>& row, W& probe, Emit emit) {
    if (!row.across.wide) return pool_by_bin<Partial, Planar>(row, probe, emit);
    const int lane = threadIdx.x % kWarp, bin = lane / kLanes, place = lane % kLanes;
    Partial results[kChannels] = {};
#pragma unroll 1
    for (int pass = 0; pass < kChannels; ++pass) {
      const Planar read(row.plane, row.level, row.channels, pass, kChannels);
      Partial totals[kLanes] = {};
#pragma unroll 1
      for (int left = 0; left < row.across.padded_count; left += kLanes) {
        const Tap<W> x = row.across.of_bin[bin][left + place];
        Partial parts[kLanes];
#pragma unroll
        for (Partial& part : parts) part = Partial::before(row.down[0].cell + x.cell);
        in_runs(row.rows, [&](int first, auto run) {
          constexpr int kRun = decltype(run)::value;
          Tap<W> taps[kRun];
          Pack<T, kLanes> values[kRun];
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            taps[i] = {row.down[first + i].cell + x.cell, row.down[first + i].weight * x.weight};
            values[i] = read(taps[i].cell);
          }
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
#pragma unroll
            for (int c = 0; c < kLanes; ++c) parts[c].add(widen(values[i].at[c]), taps[i], probe);
          }
        });
        if (left > 0) {
#pragma unroll
          for (int c = 0; c < kLanes; ++c) parts[c].merge(totals[c]);
        }
#pragma unroll
        for (int c = 0; c < kLanes; ++c) totals[c] = parts[c];
      }
#pragma unroll
      for (int c = 1; c < kChannels; ++c) results[c - 1] = results[c];
      results[kChannels - 1] = trade(trade(totals[0], totals[1], 1), trade(totals[2], totals[3], 1), 2);
    }
    if (bin < row.bins && place * kChannels < row.channels) emit(bin, results);
  }
};

}  // namespace roiops::cuda
