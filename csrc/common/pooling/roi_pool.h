// The bins of RoI max pooling.
#pragma once

#include "common/pooling/pooling.h"

namespace roiops {

// The argmax names a cell as Level::first_cell counts them. All ones, for an empty bin, is past the last.
constexpr uint32_t kNoCell = 0xffffffffu;

struct Argmax {
  void* data;   // null if it is not wanted
  bool narrow;  // 16 bits an entry in place of 32

  ROIOPS_INLINE int entry_bytes() const { return narrow ? 2 : 4; }
  ROIOPS_INLINE char* at(int64_t entry) const { return static_cast<char*>(data) + entry * entry_bytes(); }
};

constexpr int kArgmaxGroup = 16;

// A RoI's argmax is [group of 16 channels][bin][channel in the group], with a narrower last group. So the
// channels that kernels hold side by side share a cache line, and a group's lines follow each other.
struct ArgmaxRun {
  int64_t first;  // one channel's first bin
  int step;       // from bin to bin
};

ROIOPS_INLINE ArgmaxRun argmax_run(int64_t roi, int channel, int channels, int bins) {
  const int group = channel & -kArgmaxGroup;
  return {(roi * channels + group) * bins + (channel - group), lesser(kArgmaxGroup, channels - group)};
}

// One axis of a RoI, cut into bins. Bin `i` starts at first + i * (last - first + 1) / bins.
template <class W>
struct PoolAxis {
  W first, last;  // whole cells, both included
  int bins, size;

  // Written as a blend of the two ends, the numerator is exact wherever it lands on the map, however far away
  // the ends are.
  ROIOPS_INLINE double far_edge(int i) const {
    const double low = clamp<double>(first, -1e300, 1e300), high = clamp<double>(last, -1e300, 1e300);
    return clamp((bins - i) * low + i * high + i, 0.0, static_cast<double>(size) * bins) / bins;
  }

  // Clipped to the map. Most GPUs are slow at float64, so ordinary RoIs are cut in integers.
  ROIOPS_INLINE Span cells(Span of_bins) const {
    if (!(first > W(-65536) && last < W(65536))) {
      return {static_cast<int>(far_edge(of_bins.begin)), static_cast<int>(ceil(far_edge(of_bins.end)))};
    }
    const int start = static_cast<int>(first);
    const unsigned extent = static_cast<int>(last) - start + 1;
    return {clamp(start + static_cast<int>(of_bins.begin * extent / bins), 0, size),
            clamp(start + static_cast<int>(ceil_div<unsigned>(of_bins.end * extent, bins)), 0, size)};
  }
};

template <class W>
ROIOPS_INLINE PoolAxis<W> pool_axis(W low, W high, int bins, int size) {
  const W first = round(low);
  return {first, greater<W>(round(high), first), bins, size};
}

// The first maximum wins, but a NaN always takes over, as in max_pool2d. W may be a CPU vector.
template <class W>
ROIOPS_INLINE auto beats(W value, W best) {
  return (value > best) | (value != value);
}

namespace cpu {
void roi_pool_forward(const Pooling& p, Argmax argmax, int threads);
void roi_pool_backward(const Pooling& p, Argmax argmax, int threads);
}  // namespace cpu

namespace cuda {
void roi_pool_forward(const Pooling& p, Argmax argmax, const Queue& queue);
void roi_pool_backward(const Pooling& p, Argmax argmax, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
