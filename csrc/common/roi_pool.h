// The bins of RoI max pooling.
#pragma once

#include "common/pooling.h"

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

// One axis of a RoI, cut into bins.
struct PoolAxis {
  double first, last;  // whole cells, both included
  int bins, size;

  // Where bin `i` starts, clipped to the map: first + i * (last - first + 1) / bins. Written as a blend of
  // the two ends, the numerator is exact wherever it lands on the map, however far away the ends are.
  ROIOPS_INLINE double edge(int i) const {
    return clamp((bins - i) * first + i * last + i, 0.0, static_cast<double>(size) * bins) / bins;
  }

  ROIOPS_INLINE Span cells(int first_bin, int end_bin) const {
    return {static_cast<int>(edge(first_bin)), static_cast<int>(ceil(edge(end_bin)))};
  }
};

ROIOPS_INLINE PoolAxis pool_axis(double low, double high, int bins, int size) {
  const double first = clamp(round(low), -1e300, 1e300);  // keeps the products finite
  return {first, clamp(round(high), first, 1e300), bins, size};
}

// The first maximum wins, but a NaN always takes over, as in max_pool2d. W may be a CPU vector.
template <class W>
ROIOPS_INLINE auto beats(W value, W best) {
  return (value > best) | (value != value);
}

}  // namespace roiops
