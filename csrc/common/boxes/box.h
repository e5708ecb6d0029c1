// Upright (x1, y1, x2, y2) boxes and their IoU, which all families use.
#pragma once

#include "common/devices.h"
#include "common/scalar.h"

namespace roiops {

constexpr int kMaxLevels = 8;  // of a feature pyramid

template <class W>
struct Box {
  W x1, y1, x2, y2;
};

template <class W>
ROIOPS_INLINE W area(const Box<W>& box) {
  return (box.x2 - box.x1) * (box.y2 - box.y1);
}

// A box is proper unless it is empty, inverted or not finite.
template <class W>
ROIOPS_INLINE bool is_proper(const Box<W>& box) {
  const W width = box.x2 - box.x1, height = box.y2 - box.y1;
  return width > 0 && height > 0 && is_finite(width * height);
}

// An improper box becomes a point, which overlaps nothing. The functions below rely on this.
template <class W>
ROIOPS_INLINE Box<W> proper_or_point(const Box<W>& box) {
  return is_proper(box) ? box : Box<W>{};
}

// W may be a CPU vector, here and in `iou`.
template <class W>
ROIOPS_INLINE W intersection(const Box<W>& a, const Box<W>& b) {
#ifdef __CUDA_ARCH__  // one instruction each there, and the same where nothing is NaN
  return fmax(W{}, fmin(a.x2, b.x2) - fmax(a.x1, b.x1)) * fmax(W{}, fmin(a.y2, b.y2) - fmax(a.y1, b.y1));
#else
  const W width = greater(W{}, lesser(a.x2, b.x2) - greater(a.x1, b.x1));
  const W height = greater(W{}, lesser(a.y2, b.y2) - greater(a.y1, b.y1));
  return width * height;
#endif
}

template <class W>
ROIOPS_INLINE W iou(const Box<W>& a, const Box<W>& b) {
  const W shared = intersection(a, b);
  return greater(W{}, shared / (area(a) + area(b) - shared));  // 0 / 0 gives 0
}

}  // namespace roiops
