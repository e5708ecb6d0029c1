// The samples of RoIAlign. Bilinear interpolation is separable, so everything here is along one axis: the
// weight of a cell in a bin is its weight down times its weight across. A cell of weight 0 is never read.
#pragma once

#include "common/pooling/pooling.h"

namespace roiops {

struct Sampling {
  int ratio;  // samples along each side of a bin; 0 or less for one per cell
  bool aligned;
};

// The two cells that a sample lies between. Both weights are 0 for a sample off the map.
template <class W>
struct Sample {
  int low, high;
  W low_weight, high_weight;
};

// Places a sample on an axis of `size` cells. The two weights add up to `share`.
template <class W>
ROIOPS_INLINE Sample<W> sample_at(W raw, int size, W share) {
  if (!(raw >= -1 && raw <= W(size))) return {};
  const W inside = clamp(raw, W(0), W(size - 1));
  const int low = static_cast<int>(inside);
  const W fraction = inside - W(low);
  return {low, lesser(low + 1, size - 1), (1 - fraction) * share, fraction * share};
}

// Gives a range that includes every cell touched by the samples from `low` to `high`.
template <class W>
ROIOPS_INLINE Span cells_between(W low, W high, int size) {
  if (!(high >= -1 && low <= W(size))) return {};
  return {static_cast<int>(clamp(low, W(0), W(size - 1))),
          lesser(static_cast<int>(clamp(high, W(0), W(size))) + 2, size)};
}

template <class W>
ROIOPS_INLINE int samples_in(W bin_size, int ratio) {
  // Past 2^30 samples, each weighs too little to matter.
  const int one_per_cell = static_cast<int>(clamp<W>(ceil(bin_size), W(0), W(1 << 30)));
  return ratio > 0 ? ratio : one_per_cell;
}

template <class W>
struct AlignAxis {
  W start, bin_size;
  int samples, size;
  bool adaptive;
  W share;  // 1 / samples

  // The order of operations is torchvision's, so that a sample on the map's border falls on the same side.
  ROIOPS_INLINE W position(int bin, int index) const {
    const W within = (W(index) + W(0.5)) * bin_size;
    return start + W(bin) * bin_size + (samples <= 2 ? within * share : within / W(samples));
  }

  // The weights include the division by the number of samples.
  ROIOPS_INLINE Sample<W> sample(int bin, int index) const {
    return sample_at(position(bin, index), size, share);
  }

  // Gives a range that includes every sample of the bin that can touch `cells`. A huge box has any number of
  // samples, but only a few for each cell, and bisection finds them.
  ROIOPS_INLINE Span samples_near(int bin, Span cells) const {
    if (!adaptive || samples <= 4) return {0, samples};
    return {count_below(bin, W(cells.begin - 1), false), count_below(bin, W(cells.end), true)};
  }

  ROIOPS_INLINE int count_below(int bin, W limit, bool or_at) const {
    int low = 0, high = samples;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      const W at = position(bin, middle);
      at < limit || (or_at && at == limit) ? low = middle + 1 : high = middle;
    }
    return low;
  }

  // Gives a range that includes every cell that these bins touch. An inverted box runs backwards.
  ROIOPS_INLINE Span reach(Span bins) const {
    if (samples == 0) return {};
    const W first = position(bins.begin, 0), last = position(bins.end - 1, samples - 1);
    return cells_between(lesser(first, last), greater(first, last), size);
  }

  // The weight of one cell of the map, summed over the samples of a bin.
  ROIOPS_INLINE W weight(int bin, int cell) const {
    const auto of_sample = [&](int index) {
      const W raw = position(bin, index), inside = clamp(raw, W(0), W(size - 1));
      const W part = inside < W(cell) ? inside - W(cell - 1) : 1 - (inside - W(cell));
      return raw >= -1 && raw <= W(size) && part > 0 ? part * share : 0;
    };
    if (samples == 2) return of_sample(0) + of_sample(1);
    const Span near = samples_near(bin, {cell, cell + 1});
    W sum = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int index = near.begin; index < near.end; ++index) sum += of_sample(index);
    return sum;
  }
};

template <class W>
ROIOPS_INLINE AlignAxis<W> align_axis(W low, W high, int bins, int size, Sampling sampling) {
  const W shift = sampling.aligned ? W(0.5) : W(0), start = low - shift, extent = (high - shift) - start;
  const W bin_size = (sampling.aligned ? extent : greater(extent, W(1))) / W(bins);
  const int samples = samples_in(bin_size, sampling.ratio);
  return {start,
          bin_size,
          samples,
          size,
          sampling.ratio <= 0,
          samples <= 2 ? W(samples == 2 ? 0.5 : 1) : 1 / W(samples)};
}

template <class W>
struct AlignAxes {
  AlignAxis<W> y, x;
};

template <class W>
ROIOPS_INLINE AlignAxes<W> align_axes(const Pooling& p, const Roi<W>& roi, Sampling sampling) {
  const Level& level = p.levels[roi.level];
  return {align_axis(roi.box.y1, roi.box.y2, p.bins_y, level.height, sampling),
          align_axis(roi.box.x1, roi.box.x2, p.bins_x, level.width, sampling)};
}

namespace cpu {
void roi_align_forward(const Pooling& p, Sampling sampling, int threads);
void roi_align_backward(const Pooling& p, Sampling sampling, int threads);
}  // namespace cpu

namespace cuda {
void roi_align_forward(const Pooling& p, Sampling sampling, const Queue& queue);
void roi_align_backward(const Pooling& p, Sampling sampling, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
