// The samples of RoIAlign in a rotated box. They lie on a grid in the box's own frame, where u runs along its
// width and v along its height. A sample gives each of four cells its weight down times its weight across,
// and a cell of weight 0 is never read.
#pragma once

#include "common/angle.h"
#include "common/pooling/roi_align.h"

namespace roiops {

template <class W>
struct RotatedRoi : RoiPlace {
  W x, y, width, height;  // in cells of its level, whose centres are at whole numbers
  W degrees;
};

template <class W>
ROIOPS_INLINE RotatedRoi<W> read_rotated_roi(const Pooling& p, int64_t index) {
  const W* row = static_cast<const W*>(p.rois) + 6 * index;
  RotatedRoi<W> roi;
  roi.locate(p, row[0], row[3] * row[4]);
  const W scale = W(p.levels[roi.level].scale);
  roi.x = row[1] * scale - W(0.5), roi.y = row[2] * scale - W(0.5);
  roi.width = row[3] * scale, roi.height = row[4] * scale, roi.degrees = row[5];
  roi.finite = is_finite(roi.x) && is_finite(roi.y) && is_finite(roi.width) && is_finite(roi.height) &&
               is_finite(roi.degrees);
  return roi;
}

// One axis of the box, u or v. A side below 0 runs backwards, and has no adaptive samples.
template <class W>
struct RotatedAxis {
  W start, bin_size, spacing;
  int samples;  // in a bin

  // I is an integer or W, or a CPU vector of W.
  template <class I>
  ROIOPS_INLINE auto position(I bin, I index) const {
    return start + bin * bin_size + (index + W(0.5)) * spacing;
  }

  // Whether a bin has so few samples that leaving some out would save nothing.
  ROIOPS_INLINE bool takes_all() const { return samples <= 8 || !(spacing > 0); }

  // Gives a range that includes every sample of the bin from `low` to `high`.
  ROIOPS_INLINE Span between(int bin, W low, W high) const {
    const W edge = start + W(bin) * bin_size;
    const auto index = [&](W at) { return static_cast<int>(clamp(at, W(0), W(1 << 30))); };
    return {index((low - edge) / spacing - 1), lesser(index((high - edge) / spacing + 2), samples)};
  }
};

template <class W>
ROIOPS_INLINE RotatedAxis<W> rotated_axis(W side, int bins, int ratio) {
  const W bin_size = side / W(bins);
  const int samples = samples_in(bin_size, ratio);
  return {W(-0.5) * side, bin_size, bin_size / W(greater(samples, 1)), samples};
}

template <class W>
struct RotatedSample {
  Sample<W> y, x;  // the weights down include the division by the number of samples
};

template <class W>
struct RotatedGrid {
  RotatedAxis<W> v, u;
  W x, y;
  Rotation<W> rotation;
  int height, width;  // of the map
  W share;            // of a sample in its bin

  // Where a point of the box's frame is on the map. P is W or a CPU vector.
  template <class P>
  ROIOPS_INLINE P x_of(P at_v, P at_u) const {
    return (x + at_v * rotation.sin) + at_u * rotation.cos;
  }
  template <class P>
  ROIOPS_INLINE P y_of(P at_v, P at_u) const {
    return (y + at_v * rotation.cos) - at_u * rotation.sin;
  }

  ROIOPS_INLINE RotatedSample<W> sample(W at_v, W at_u) const {
    return {sample_at(y_of(at_v, at_u), height, share), sample_at(x_of(at_v, at_u), width, W(1))};
  }

  // A huge box has any number of samples, but only a few for each cell. This gives the rows of samples, in a
  // row of bins, that include all those able to touch `cells`.
  ROIOPS_INLINE Span rows_near(int bin_y, Window cells) const {
    if (v.takes_all()) return {0, v.samples};
    const W middle_x = W(0.5) * W(cells.x.begin + cells.x.end - 1) - x;
    const W middle_y = W(0.5) * W(cells.y.begin + cells.y.end - 1) - y;
    const W middle = middle_x * rotation.sin + middle_y * rotation.cos;
    const W radius = (W(0.5) * W(cells.x.size()) + kMargin) * greater(rotation.sin, -rotation.sin) +
                     (W(0.5) * W(cells.y.size()) + kMargin) * greater(rotation.cos, -rotation.cos);
    return v.between(bin_y, middle - radius, middle + radius);
  }

  // Does the same for the samples of one bin in the row at `at_v`.
  ROIOPS_INLINE Span columns_near(int bin_x, W at_v, Window cells) const {
    if (u.takes_all()) return {0, u.samples};
    W low = -INFINITY, high = INFINITY;
    const auto cut = [&](W origin, W slope, Span span) {
      const W before = W(span.begin) - kMargin - origin, after = W(span.end) + kMargin - origin;
      if (slope == 0) return before <= 0 && after >= 0;
      low = greater(low, (slope > 0 ? before : after) / slope);
      high = lesser(high, (slope > 0 ? after : before) / slope);
      return low <= high;
    };
    const bool crosses =
        cut(x_of(at_v, W(0)), rotation.cos, cells.x) && cut(y_of(at_v, W(0)), -rotation.sin, cells.y);
    return crosses ? u.between(bin_x, low, high) : Span{};
  }

  // Calls body(sample) in row order for samples of a bin that include all those able to touch `cells`.
  template <class Body>
  ROIOPS_INLINE void for_each_sample(int bin_y, int bin_x, Window cells, Body body) const {
    const Span rows = rows_near(bin_y, cells);
    for (int row = rows.begin; row < rows.end; ++row) {
      const W at_v = v.position(bin_y, row);
      const Span columns = columns_near(bin_x, at_v, cells);
      for (int column = columns.begin; column < columns.end; ++column)
        body(sample(at_v, u.position(bin_x, column)));
    }
  }

  // Gives a window that includes every cell that these bins touch.
  ROIOPS_INLINE Window reach(Window bins) const {
    if (v.samples == 0 || u.samples == 0) return {};
    const W v0 = v.position(bins.y.begin, 0), v1 = v.position(bins.y.end - 1, v.samples - 1);
    const W u0 = u.position(bins.x.begin, 0), u1 = u.position(bins.x.end - 1, u.samples - 1);
    const auto span = [](W a, W b, W c, W d, int size) {
      return cells_between(lesser(lesser(a, b), lesser(c, d)), greater(greater(a, b), greater(c, d)), size);
    };
    const Window cells{span(y_of(v0, u0), y_of(v0, u1), y_of(v1, u0), y_of(v1, u1), height),
                       span(x_of(v0, u0), x_of(v0, u1), x_of(v1, u0), x_of(v1, u1), width)};
    return cells.empty() ? Window{} : cells;
  }

  ROIOPS_INLINE Window whole_map() const { return {{0, height}, {0, width}}; }

  static constexpr W kMargin = 2;  // a sample touches cells up to 1 away, and the rest is for rounding
};

// The RoI must be finite. `ratio` is as in Sampling.
template <class W>
ROIOPS_INLINE RotatedGrid<W> rotated_grid(const Pooling& p, const RotatedRoi<W>& roi, int ratio) {
  const Level& level = p.levels[roi.level];
  const RotatedAxis<W> v = rotated_axis(roi.height, p.bins_y, ratio);
  const RotatedAxis<W> u = rotated_axis(roi.width, p.bins_x, ratio);
  const W share = 1 / greater(W(v.samples) * W(u.samples), W(1));
  return {v, u, roi.x, roi.y, rotation_of(roi.degrees), level.height, level.width, share};
}

namespace cpu {
void roi_align_rotated_forward(const Pooling& p, int ratio, int threads);
void roi_align_rotated_backward(const Pooling& p, int ratio, int threads);
}  // namespace cpu

namespace cuda {
void roi_align_rotated_forward(const Pooling& p, int ratio, const Queue& queue);
void roi_align_rotated_backward(const Pooling& p, int ratio, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
