// RoIAlign on the shared forward and backward frames.
#include "common/roi_align.h"
#include "cuda/pooling.cuh"

namespace roiops::cuda {
namespace {

constexpr int kTaps = 4;

// The cells that two neighbouring samples touch along one axis. Where they share a cell, one tap takes both
// weights and the other is left with 0, so the usual 2x2 samples cost about 9 loads in place of 16.
template <class W>
struct Taps {
  Pack<int, kTaps> cells;
  Pack<W, kTaps> weights;
};

template <class W>
__device__ __forceinline__ Taps<W> taps_of(const AlignAxis<W>& axis, int bin, Span samples) {
  const Sample<W> a = samples.size() > 0 ? axis.sample(bin, samples.begin) : Sample<W>{};
  const Sample<W> b = samples.size() > 1 ? axis.sample(bin, samples.begin + 1) : Sample<W>{};
  Taps<W> taps{{{a.low, a.high, b.low, b.high}},
               {{a.low_weight, a.high_weight, b.low_weight, b.high_weight}}};
#pragma unroll
  for (int later = 2; later < kTaps; ++later) {
#pragma unroll
    for (int earlier = 0; earlier < 2; ++earlier) {
      if (taps.cells.at[earlier] != taps.cells.at[later]) continue;
      taps.weights.at[earlier] += taps.weights.at[later];
      taps.weights.at[later] = 0;
    }
  }
  return taps;
}

template <class W>
struct MeanOfBin {
  // The taps are those of the first two samples, which are usually all there are.
  struct Bin {
    Taps<W> down, across;
    Span rows, columns;  // of samples
    int y, x;
  };
  Sampling sampling;

  __device__ __forceinline__ Bin describe(const Pooling& p, const Roi<W>& roi, int y, int x) const {
    const AlignAxes<W> axes = align_axes(p, roi, sampling);
    const Span rows = axes.y.samples_near(y, {0, axes.y.size}),
               columns = axes.x.samples_near(x, {0, axes.x.size});
    return {taps_of(axes.y, y, rows), taps_of(axes.x, x, columns), rows, columns, y, x};
  }

  __device__ __forceinline__ void skip(const Pooling&, Element) const {}

  template <class Reader>
  __device__ __forceinline__ static void add(const Taps<W> down, const Taps<W> across, uint32_t width,
                                             const Reader& read, W (&sums)[Reader::kChannels]) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (down.weights.at[i] == 0) continue;
      decltype(read(0)) values[kTaps] = {};
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        if (across.weights.at[j] != 0) values[j] = read(down.cells.at[i] * width + across.cells.at[j]);
      }
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        const W weight = down.weights.at[i] * across.weights.at[j];
#pragma unroll
        for (int c = 0; c < Reader::kChannels; ++c) sums[c] = fma(weight, widen(values[j].at[c]), sums[c]);
      }
    }
  }

  template <class Reader>
  __device__ __forceinline__ void pool(const Pooling& p, const Roi<W>& roi, const Bin& bin,
                                       const Reader& read, Element, W (&sums)[Reader::kChannels]) const {
    const uint32_t width = p.levels[roi.level].width;
#pragma unroll
    for (int c = 0; c < Reader::kChannels; ++c) sums[c] = 0;
    if (bin.rows.size() <= 2 && bin.columns.size() <= 2) return add(bin.down, bin.across, width, read, sums);
    const AlignAxes<W> axes = align_axes(p, roi, sampling);
    for (int row = bin.rows.begin; row < bin.rows.end; row += 2) {
      const Taps<W> down = taps_of(axes.y, bin.y, {row, bin.rows.end});
      for (int column = bin.columns.begin; column < bin.columns.end; column += 2) {
        add(down, taps_of(axes.x, bin.x, {column, bin.columns.end}), width, read, sums);
      }
    }
  }
};

// The transpose of the forward pass, gathered by cell: each cell that a patch of bins touches gets one
// addition, however many samples read it. The lanes work out the weights of 8 rows and 4 columns of cells
// at a time, and a vote says which are not 0.
template <class W>
struct ToTaps {
  static constexpr int kRows = kWarp / kPatchRows, kColumns = kWarp / kPatchColumns;
  struct Tables {
    Pack<W, kPatchRows> down[kRows];  // by cell, then bin
    W across[kColumns][kPatchColumns];
  };
  Sampling sampling;

  __device__ __forceinline__ Window reach(const Pooling& p, const Roi<W>& roi, int y, int x) const {
    const AlignAxes<W> axes = align_axes(p, roi, sampling);
    return {axes.y.reach({y, y + 1}), axes.x.reach({x, x + 1})};
  }

  // Lane (cell, bin) stores its weight. Returns a bit for each that is not 0.
  template <int kBins>
  __device__ __forceinline__ static unsigned weigh(const AlignAxis<W>& axis, Span bins, Span cells, W& slot) {
    const int lane = threadIdx.x % kWarp, bin = bins.begin + lane % kBins, cell = cells.begin + lane / kBins;
    const W weight = bin < bins.end && cell < cells.end ? axis.weight(bin, cell) : 0;
    __syncwarp();  // the last table has been read
    slot = weight;
    __syncwarp();
    return __ballot_sync(kAllLanes, weight != 0);
  }

  template <class Add>
  __device__ __forceinline__ void spread(const Pooling& p, const Roi<W>& roi, const Patch<W>& patch,
                                         Window window, Tables& tables, Add add) const {
    const int lane = threadIdx.x % kWarp;
    const AlignAxes<W> axes = align_axes(p, roi, sampling);
    const Window cells = window.within({axes.y.reach(patch.rows), axes.x.reach(patch.columns)});
    for (int top = cells.y.begin; top < cells.y.end; top += kRows) {
      const unsigned down = weigh<kPatchRows>(axes.y, patch.rows, {top, cells.y.end},
                                              tables.down[lane / kPatchRows].at[lane % kPatchRows]);
      for (int left = cells.x.begin; down && left < cells.x.end; left += kColumns) {
        const unsigned across =
            weigh<kPatchColumns>(axes.x, patch.columns, {left, cells.x.end},
                                 tables.across[lane / kPatchColumns][lane % kPatchColumns]);
        if (patch.channel < p.channels) gather(patch, tables, down, across, top, left, add);
      }
    }
  }

  template <class Add>
  __device__ __forceinline__ static void gather(const Patch<W>& patch, const Tables& tables, unsigned down,
                                                unsigned across, int top, int left, Add add) {
    for (int x = 0; across; ++x, across >>= kPatchColumns) {
      unsigned bins = across & ((1u << kPatchColumns) - 1);
      if (!bins) continue;
      // A row of bins that is not wanted sums leftovers here, but has no bit in `down`.
      W by_row[kPatchRows] = {};
      for (; bins; bins &= bins - 1) {
        const int bin = __ffs(bins) - 1;
#pragma unroll
        for (int r = 0; r < kPatchRows; ++r)
          by_row[r] = fma(tables.across[x][bin], patch.grad[r * kPatchColumns + bin], by_row[r]);
      }
      unsigned rows = down;
      for (int y = 0; rows; ++y, rows >>= kPatchRows) {
        if (!(rows & ((1u << kPatchRows) - 1))) continue;
        const Pack<W, kPatchRows> weights = tables.down[y];
        W sum = 0;
#pragma unroll
        for (int r = 0; r < kPatchRows; ++r) {
          if (rows >> r & 1) sum = fma(weights.at[r], by_row[r], sum);
        }
        add(top + y, left + x, sum);
      }
    }
  }
};

ROIOPS_POOLING_KERNELS(roi_align)

}  // namespace

void roi_align_forward(const Pooling& p, Sampling sampling, Stream stream) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    forward<T>(p, MeanOfBin<Work<T>>{sampling}, stream);
  });
}

void roi_align_backward(const Pooling& p, Sampling sampling, Sum sum, Stream stream) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    backward<T>(p, ToTaps<Work<T>>{sampling}, sum, stream);
  });
}

}  // namespace roiops::cuda
