// RoI max pooling's taps and accumulator, for the kernels of pooling_forward.cuh. A winner is the cell that
// holds a bin's maximum.
#include "common/pooling/roi_pool.h"
#include "cuda/pooling/pooling_forward.cuh"

namespace roiops::cuda {
namespace {

// Records the winners of a few neighbouring channels, for the bins of one row.
struct Recorder {
  char* first;
  int step;  // from bin to bin
  uint32_t first_cell;
  int channels;  // from the first to the last that there is
  bool narrow;

  template <class Entry, int kCount>
  __device__ __forceinline__ void store(int column, const uint32_t (&cells)[kCount]) const {
    Entry* to = cell_at(reinterpret_cast<Entry*>(first), column * step, sizeof(Entry));
    if (kCount == 1 || channels % kCount) {
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        if (c < channels) to[c] = static_cast<Entry>(cells[c]);
      }
    } else if constexpr (kCount > 1) {
      // Built as integers of up to 8 bytes: the compiler splits the store of a struct here.
      constexpr int kPerWord = sizeof(Entry) * kCount < 8 ? kCount : 8 / sizeof(Entry);
      using Word = std::conditional_t<sizeof(Entry) * kPerWord == 8, uint64_t, uint32_t>;
#pragma unroll
      for (int from = 0; from < kCount; from += kPerWord) {
        Word word = 0;
#pragma unroll
        for (int c = 0; c < kPerWord; ++c)
          word |= Word{static_cast<Entry>(cells[from + c])} << 8 * sizeof(Entry) * c;
        *reinterpret_cast<Word*>(to + from) = word;
      }
    }
  }

  template <class Partial, int kCount>
  __device__ __forceinline__ void record(int column, bool found, const Partial (&results)[kCount]) const {
    const uint32_t none = found ? 0 : kNoCell;
    uint32_t cells[kCount];
#pragma unroll
    for (int c = 0; c < kCount; ++c) cells[c] = (first_cell + results[c].winner) | none;
    narrow ? store<uint16_t>(column, cells) : store<uint32_t>(column, cells);
  }
};

template <class W, bool kRecord>
struct RoiPool : Upright<W> {
  Argmax argmax;

  struct Partial {
    W value;
    uint32_t winner = 0;

    __device__ __forceinline__ static Partial before(uint32_t first_cell) { return {-INFINITY, first_cell}; }
    // Cells must come in row order. An addition finds a NaN sooner than a second comparison does.
    __device__ __forceinline__ void add(W cell, Tap<W> tap, W& probe) {
      probe += cell;
      if (cell > value) *this = {cell, tap.cell};
    }
    __device__ __forceinline__ void merge(Partial other) {
      if ((other.value > value) | ((other.value == value) & (other.winner < winner))) *this = other;
    }
    __device__ __forceinline__ Partial from_lane(int distance) const {
      return {__shfl_xor_sync(kAllLanes, value, distance), __shfl_xor_sync(kAllLanes, winner, distance)};
    }
    __device__ __forceinline__ void finish(W&) const {}
  };

  struct Taps {
    int first_cell, count;

    __device__ __forceinline__ Tap<W> at(int index) const {
      return {static_cast<uint32_t>(first_cell + index), 1};
    }
  };

  __device__ __forceinline__ Taps taps(const Pooling& p, const Roi<W>& roi, bool across, int bin) const {
    const Level& level = p.levels[roi.level];
    const Span cells = pool_axis(across ? roi.box.x1 : roi.box.y1, across ? roi.box.x2 : roi.box.y2,
                                 across ? p.bins_x : p.bins_y, across ? level.width : level.height)
                           .cells({bin, bin + 1});
    return {cells.begin, cells.size()};
  }

  __device__ __forceinline__ auto recorder(const Pooling& p, Element element, int level) const {
    if constexpr (kRecord) {
      const ArgmaxRun run = argmax_run(element.roi, element.channel, p.channels, p.bins_y * p.bins_x);
      return Recorder{in_register(argmax.at(run.first + int64_t{element.bin(p)} * run.step)),
                      in_register(run.step), in_register(p.levels[level].first_cell),
                      p.channels - element.channel, argmax.narrow};
    } else {
      return NoRecorder{};
    }
  }

  template <class T>
  __device__ __forceinline__ bool element(const Pooling& p, const Roi<W>& roi, Element element,
                                          const T* plane, Partial& result) const {
    const Taps down = taps(p, roi, false, element.y), across = taps(p, roi, true, element.x);
    const uint32_t width = p.levels[roi.level].width, cell_bytes = cell_bytes_of<T>(p.levels[roi.level]);
    const bool found = down.count > 0 && across.count > 0;
    const uint32_t first = down.first_cell * width + across.first_cell, end = first + down.count * width;
    result = Partial::before(first);
    // Four loads go out at a time, in row order. Past the end the last one repeats, which changes nothing.
    uint32_t cell = first, row_last = first + across.count - 1;
    const uint32_t last = end - width + across.count - 1, to_next_row = width - across.count + 1;
#pragma unroll 1
    for (bool more = found; more;) {
      uint32_t cells[4];
      T values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = load(cell_at(plane, cells[i] = cell, cell_bytes));
        more = cell != last;
        const bool row_ends = cell == row_last;
        cell += !more ? 0 : row_ends ? to_next_row : 1;
        row_last += row_ends ? width : 0;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (beats(widen(values[i]), result.value)) result = {widen(values[i]), cells[i]};
      }
    }
    return found;
  }
};

}  // namespace

void roi_pool_forward(const Pooling& p, Argmax argmax, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    argmax.data ? forward<T>(p, RoiPool<Work<T>, true>{{}, argmax}, queue.allocate, queue.stream)
                : forward<T>(p, RoiPool<Work<T>, false>{{}, argmax}, queue.allocate, queue.stream);
  });
}

}  // namespace roiops::cuda
