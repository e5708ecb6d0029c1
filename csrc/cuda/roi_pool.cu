// RoI max pooling on the shared forward and backward frames.
#include "common/roi_pool.h"
#include "cuda/pooling.cuh"

namespace roiops::cuda {
namespace {

template <class W>
__device__ __forceinline__ Window bin_window(const Pooling& p, const Roi<W>& roi, int y, int x) {
  const Level& level = p.levels[roi.level];
  return {pool_axis(roi.box.y1, roi.box.y2, p.bins_y, level.height).cells(y, y + 1),
          pool_axis(roi.box.x1, roi.box.x2, p.bins_x, level.width).cells(x, x + 1)};
}

template <class W, bool kRecord>
struct MaxOfBin {
  using Bin = Window;
  Argmax argmax;

  __device__ __forceinline__ Bin describe(const Pooling& p, const Roi<W>& roi, int y, int x) const {
    return bin_window(p, roi, y, x);
  }

  // Records the winners of the `present` first of kCount channels, in one store if `whole`.
  template <class Entry, int kCount>
  __device__ __forceinline__ void record(const Pooling& p, Element element, const uint32_t (&cells)[kCount],
                                         bool whole, int present) const {
    const ArgmaxRun run = argmax_run(element.roi, element.channel, p.channels, p.bins_y * p.bins_x);
    Entry* to = static_cast<Entry*>(argmax.data) + run.first + int64_t{element.bin} * run.step;
    if (!whole) {
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        if (c < present) to[c] = static_cast<Entry>(cells[c]);
      }
    } else if constexpr (kCount > 1) {
      // Built as integers of up to 8 bytes: the compiler splits the store of a struct here.
      constexpr int kPerWord = sizeof(Entry) * kCount < 8 ? kCount : 8 / sizeof(Entry);
      using Word = std::conditional_t<sizeof(Entry) * kPerWord == 8, uint64_t, uint32_t>;
#pragma unroll
      for (int first = 0; first < kCount; first += kPerWord) {
        Word word = 0;
#pragma unroll
        for (int c = 0; c < kPerWord; ++c)
          word |= Word{static_cast<Entry>(cells[first + c])} << 8 * sizeof(Entry) * c;
        *reinterpret_cast<Word*>(to + first) = word;
      }
    }
  }

  __device__ __forceinline__ void skip(const Pooling& p, Element element) const {
    if (!kRecord) return;
    const uint32_t none[] = {kNoCell};
    argmax.narrow ? record<uint16_t>(p, element, none, false, 1)
                  : record<uint32_t>(p, element, none, false, 1);
  }

  template <class Reader>
  __device__ __forceinline__ void pool(const Pooling& p, const Roi<W>& roi, const Bin bin, const Reader& read,
                                       Element element, W (&best)[Reader::kChannels]) const {
    constexpr int kChannels = Reader::kChannels, kInFlight = 4;
    const uint32_t width = p.levels[roi.level].width, first_cell = p.levels[roi.level].first_cell;
    uint32_t cell = bin.y.begin * width + bin.x.begin, row_last = cell + bin.x.size() - 1;
    const uint32_t last = row_last + (bin.y.size() - 1) * width, to_next_row = width - bin.x.size() + 1;
    uint32_t winners[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      best[c] = bin.empty() ? W(0) : W(-INFINITY);
      winners[c] = bin.empty() ? kNoCell - first_cell : cell;
    }
    // Cells are loaded four at a time in row order. Past the end the last one repeats, which changes nothing.
    for (bool more = !bin.empty(); more;) {
      uint32_t cells[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        cells[i] = cell;
        more = cell != last;
        const bool row_ends = cell == row_last;
        cell += !more ? 0 : row_ends ? to_next_row : 1;
        row_last += row_ends ? width : 0;
      }
      decltype(read(0)) values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) values[i] = read(cells[i]);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const W value = widen(values[i].at[c]);
          if (beats(value, best[c])) best[c] = value, winners[c] = cells[i];
        }
      }
    }
    if constexpr (kRecord) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) winners[c] += first_cell;
      const bool whole = Reader::kWhole || p.channels % kChannels == 0;
      const int present = p.channels - element.channel;
      argmax.narrow ? record<uint16_t>(p, element, winners, whole, present)
                    : record<uint32_t>(p, element, winners, whole, present);
    }
  }
};

template <class W>
struct ToWinner {
  struct Tables {};
  Argmax argmax;

  __device__ __forceinline__ Window reach(const Pooling& p, const Roi<W>& roi, int y, int x) const {
    return bin_window(p, roi, y, x);
  }

  template <class Add>
  __device__ __forceinline__ void spread(const Pooling& p, const Roi<W>& roi, const Patch<W>& patch, Window,
                                         Tables&, Add add) const {
    if (patch.channel >= p.channels) return;
    const uint32_t first_cell = p.levels[roi.level].first_cell;
    const ArgmaxRun run = argmax_run(patch.roi, patch.channel, p.channels, p.bins_y * p.bins_x);
    constexpr int kInFlight = 2 * kPatchColumns;  // loads that go out before the first is needed
#pragma unroll 1
    for (int first = 0; first < kWarp; first += kInFlight) {
      const unsigned wanted = patch.wanted >> first;
      const uint32_t first_bin = (patch.rows.begin + first / kPatchColumns) * p.bins_x + patch.columns.begin;
      uint32_t cells[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t bin = first_bin + i / kPatchColumns * p.bins_x + i % kPatchColumns;
        const char* entry = cell_at(argmax.at(run.first), bin, run.step * argmax.entry_bytes());
        if (!(wanted >> i & 1)) continue;
        cells[i] = argmax.narrow ? *reinterpret_cast<const uint16_t*>(entry)
                                 : *reinterpret_cast<const uint32_t*>(entry);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (!(wanted >> i & 1)) continue;
        add.to_cell(cells[i] - first_cell, patch.grad[first + i]);  // kNoCell is past the last
      }
    }
  }
};

ROIOPS_POOLING_KERNELS(roi_pool)

}  // namespace

void roi_pool_forward(const Pooling& p, Argmax argmax, Stream stream) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    argmax.data ? forward<T>(p, MaxOfBin<Work<T>, true>{argmax}, stream)
                : forward<T>(p, MaxOfBin<Work<T>, false>{argmax}, stream);
  });
}

void roi_pool_backward(const Pooling& p, Argmax argmax, Sum sum, Stream stream) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    backward<T>(p, ToWinner<Work<T>>{argmax}, sum, stream);
  });
}

}  // namespace roiops::cuda
