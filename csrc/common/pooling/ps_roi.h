// Position-sensitive pooling, in which every bin of every output channel reads a channel of its own. There is
// one level. Pooling::channels counts the output's channels, and the map has ps_channels.
#pragma once

#include "common/pooling/roi_align.h"

namespace roiops {

// An output value's place in its RoI's row is also the channel that it reads.
ROIOPS_INLINE int64_t ps_channels(const Pooling& p) { return int64_t{p.channels} * p.bins_y * p.bins_x; }

// ps_roi_align takes the samples of roi_align with `aligned`.
ROIOPS_INLINE Sampling ps_sampling(int ratio) { return {ratio, true}; }

// One axis of a RoI of ps_roi_pool, whose bins are means of whole cells, and 0 if they have none. The values
// are torchvision's, so edges are cut in the working precision, and the map's last cell is never read.
template <class W>
struct PsPoolAxis {
  W start, bin_size;
  int size;

  ROIOPS_INLINE Span cells(Span bins) const {
    const auto on_map = [&](W edge) { return static_cast<int>(clamp(start + edge, W(0), W(size - 1))); };
    return {on_map(floor(W(bins.begin) * bin_size)), on_map(ceil(W(bins.end) * bin_size))};
  }
};

template <class W>
ROIOPS_INLINE PsPoolAxis<W> ps_pool_axis(W low, W high, int bins, int size) {
  const auto whole = [](W corner) -> W { return round(clamp(corner, W(-0x1p60), W(0x1p60))); };
  const W start = whole(low);
  return {start, greater(whole(high) - start, W(1)) / W(bins), size};
}

template <class W>
struct PsPoolAxes {
  PsPoolAxis<W> y, x;
};

template <class W>
ROIOPS_INLINE PsPoolAxes<W> ps_pool_axes(const Pooling& p, const Roi<W>& roi) {
  return {ps_pool_axis(roi.box.y1, roi.box.y2, p.bins_y, p.levels[0].height),
          ps_pool_axis(roi.box.x1, roi.box.x2, p.bins_x, p.levels[0].width)};
}

namespace cpu {
void ps_roi_align_forward(const Pooling& p, int ratio, int threads);
void ps_roi_align_backward(const Pooling& p, int ratio, int threads);
void ps_roi_pool_forward(const Pooling& p, int threads);
void ps_roi_pool_backward(const Pooling& p, int threads);
}  // namespace cpu

namespace cuda {
void ps_roi_align_forward(const Pooling& p, int ratio, const Queue& queue);
void ps_roi_align_backward(const Pooling& p, int ratio, const Queue& queue);
void ps_roi_pool_forward(const Pooling& p, const Queue& queue);
void ps_roi_pool_backward(const Pooling& p, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
