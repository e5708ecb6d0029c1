// The arguments that all pooling ops share, and the map and place that a RoI reads.
#pragma once

#include "common/boxes/box.h"

namespace roiops {

// One [images, channels, height, width] map: features going forward, their gradient going backward. A
// gradient is contiguous or channel-last, and a backward pass writes every element of it.
struct Level {
  void* data;
  int64_t image_stride, channel_stride, row_stride, column_stride;  // in elements
  int height, width;
  double scale;
  double min_area;      // smaller RoIs go to an earlier level
  uint32_t first_cell;  // cells are numbered in row order, level after level
};

struct Pooling {
  Level levels[kMaxLevels];
  int level_count;
  DType dtype;
  int images, channels;
  const void* rois;  // [roi_count, roi_columns] in the working precision
  int64_t roi_count;
  int bins_y, bins_x;
  void* pooled;         // [roi_count, channels, bins_y, bins_x]: the output, or its gradient
  int roi_columns = 5;  // 6 for rotated RoIs
  // The caller has chosen each RoI's level, and the first column is image * kMaxLevels + level.
  bool levels_given = false;
};

// The half-open range [begin, end).
struct Span {
  int begin, end;

  ROIOPS_INLINE int size() const { return end - begin; }
  ROIOPS_INLINE bool empty() const { return end <= begin; }
  ROIOPS_INLINE Span within(Span other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
};

struct Window {
  Span y, x;

  ROIOPS_INLINE bool empty() const { return y.empty() || x.empty(); }
  ROIOPS_INLINE int64_t cells() const { return empty() ? 0 : int64_t{y.size()} * x.size(); }
  ROIOPS_INLINE Window within(Window other) const { return {y.within(other.y), x.within(other.x)}; }
};

// The map that a RoI of any shape reads.
struct RoiPlace {
  bool has_image;  // the image index is whole and in range
  bool finite;
  int image, level;

  ROIOPS_INLINE bool usable() const { return has_image && finite; }

  // Sets every field except `finite`.
  template <class W>
  ROIOPS_INLINE void locate(const Pooling& p, W image_index, W box_area) {
    const int maps = p.levels_given ? p.images * kMaxLevels : p.images;
    image = static_cast<int>(clamp(image_index, W(0), W(greater(maps - 1, 0))));
    has_image = W(image) == image_index && p.images > 0;
    level = 0;
    if (p.levels_given) {
      level = lesser(image % kMaxLevels, p.level_count - 1);
      image = lesser(image / kMaxLevels, greater(p.images - 1, 0));
      return;
    }
    while (level + 1 < p.level_count && box_area >= W(p.levels[level + 1].min_area)) ++level;
  }
};

template <class W>
struct Roi : RoiPlace {
  Box<W> box;  // in cells of its level
};

template <class W>
ROIOPS_INLINE Roi<W> read_roi(const Pooling& p, int64_t index) {
  const W* row = static_cast<const W*>(p.rois) + 5 * index;
  const Box<W> box{row[1], row[2], row[3], row[4]};
  Roi<W> roi;
  roi.locate(p, row[0], area(box));
  const W scale = W(p.levels[roi.level].scale);
  roi.box = {box.x1 * scale, box.y1 * scale, box.x2 * scale, box.y2 * scale};
  roi.finite =
      is_finite(roi.box.x1) && is_finite(roi.box.y1) && is_finite(roi.box.x2) && is_finite(roi.box.y2);
  return roi;
}

template <class T>
ROIOPS_INLINE T* plane_of(const Level& level, int image, int channel) {
  return static_cast<T*>(level.data) + image * level.image_stride + channel * level.channel_stride;
}

}  // namespace roiops
