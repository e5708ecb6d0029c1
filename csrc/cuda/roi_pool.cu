// RoI max pooling on the shared forward and backward frames.
#include "common/roi_pool.h"
#include "cuda/pooling_backward.cuh"
#include "cuda/pooling_forward.cuh"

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
  uint32_t* argmax;

  __device__ __forceinline__ Bin describe(const Pooling& p, const Roi<W>& roi, int y, int x) const {
    return bin_window(p, roi, y, x);
  }

  __device__ __forceinline__ void skip(int64_t element) const {
    if (kRecord) argmax[element] = kNoCell;
  }

  // `element` is the first channel's place in the argmax.
  template <class Reader>
  __device__ __forceinline__ void pool(const Pooling& p, const Roi<W>& roi, const Bin bin, const Reader& read,
                                       int64_t element, W (&best)[Reader::kChannels]) const {
    constexpr int kChannels = Reader::kChannels, kInFlight = 4;
    const uint32_t width = p.levels[roi.level].width, first_cell = p.levels[roi.level].first_cell;
    Pack<uint32_t, kChannels> winner;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      best[c] = bin.empty() ? W(0) : W(-INFINITY);
      winner.at[c] = bin.empty() ? kNoCell : first_cell + bin.y.begin * width + bin.x.begin;
    }
    // Cells are loaded four at a time in row order. Past the end the last one repeats, which changes nothing.
    int y = bin.y.begin, x = bin.x.begin;
    for (bool more = !bin.empty(); more;) {
      decltype(read(0, 0)) values[kInFlight];
      uint32_t cells[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        values[i] = read(y, x);
        cells[i] = first_cell + y * width + x;
        const bool row_ends = x + 1 == bin.x.end;
        more = !row_ends || y + 1 < bin.y.end;
        if (more) y += row_ends, x = row_ends ? bin.x.begin : x + 1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          const W value = widen(values[i].at[c]);
          if (beats(value, best[c])) best[c] = value, winner.at[c] = cells[i];
        }
      }
    }
    if constexpr (kRecord && Reader::kWhole) {
      *reinterpret_cast<Pack<uint32_t, kChannels>*>(argmax + element) = winner;
    } else if constexpr (kRecord) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (c < read.present) argmax[element + c] = winner.at[c];
      }
    }
  }
};

template <class W>
struct ToWinner {
  struct Tables {};
  const uint32_t* argmax;

  __device__ __forceinline__ Window reach(const Pooling& p, const Roi<W>& roi, int y, int x) const {
    return bin_window(p, roi, y, x);
  }

  template <class Add>
  __device__ __forceinline__ void spread(const Pooling& p, const Roi<W>& roi, const Patch<W>& patch,
                                         Window window, Tables&, Add add) const {
    if (patch.channel >= p.channels) return;
    const uint32_t width = p.levels[roi.level].width, first_cell = p.levels[roi.level].first_cell;
    for (int row = 0; row < patch.rows.size(); ++row) {
      const unsigned wanted = patch.wanted >> row * kPatchColumns & ((1u << kPatchColumns) - 1);
      if (!wanted) continue;
      const int64_t first_bin =
          (patch.roi * p.bins_y + patch.rows.begin + row) * p.bins_x + patch.columns.begin;
      const uint32_t* winners = argmax + first_bin * p.channels + patch.channel;
      uint32_t cells[kPatchColumns];  // all loads go out before the first is needed
#pragma unroll
      for (int i = 0; i < kPatchColumns; ++i)
        cells[i] = wanted >> i & 1 ? winners[int64_t{i} * p.channels] : kNoCell;
#pragma unroll
      for (int i = 0; i < kPatchColumns; ++i) {
        // kNoCell, like any other value that is not on this level, falls below the last row.
        const uint32_t y = (cells[i] - first_cell) / width, x = (cells[i] - first_cell) % width;
        if (y - window.y.begin < static_cast<uint32_t>(window.y.size()) &&
            x - window.x.begin < static_cast<uint32_t>(window.x.size())) {
          add(y, x, patch.grad[row * kPatchColumns + i]);
        }
      }
    }
  }
};

template <class T, class Op>
__global__ void __launch_bounds__(kForwardThreads)
    roi_pool_forward_channel_last(const __grid_constant__ Pooling p, const Op op) {
  pool_channel_last<T>(p, op);
}

template <class T, class Op>
__global__ void __launch_bounds__(kForwardThreads)
    roi_pool_forward_planar(const __grid_constant__ Pooling p, const Op op) {
  pool_planar<T>(p, op);
}

template <class T, class Op>
__global__ void __launch_bounds__(kBackwardThreads<T>)
    roi_pool_backward_atomic(const __grid_constant__ Pooling p, const Op op) {
  sum_with_atomics<T>(p, op);
}

template <class T, class Op>
__global__ void __launch_bounds__(kBackwardThreads<T>, kOwnedBlocksPerSm)
    roi_pool_backward_owned(const __grid_constant__ Pooling p, const Op op) {
  sum_in_owned_tiles<T>(p, op);
}

template <class T, class Op>
void forward(const Pooling& p, Op op, Stream stream) {
  launch_forward<T, Op>(roi_pool_forward_channel_last<T, Op>, roi_pool_forward_planar<T, Op>, p, op, stream);
}

}  // namespace

void roi_pool_forward(const Pooling& p, uint32_t* argmax, Stream stream) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    argmax ? forward<T>(p, MaxOfBin<Work<T>, true>{argmax}, stream)
           : forward<T>(p, MaxOfBin<Work<T>, false>{nullptr}, stream);
  });
}

void roi_pool_backward(const Pooling& p, const uint32_t* argmax, Sum sum, Stream stream) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    using Op = ToWinner<Work<T>>;
    launch_backward<T, Op>(roi_pool_backward_atomic<T, Op>, roi_pool_backward_owned<T, Op>, p, Op{argmax},
                           sum, stream);
  });
}

}  // namespace roiops::cuda
