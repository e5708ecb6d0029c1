// A spatial index of upright boxes. It orders them by area, aspect ratio and position, so that all boxes
// whose IoU with a given one can pass a threshold t lie in a few short runs. The runs may hold too many boxes
// and may repeat some, but never miss one. The index holds no IoU test: at threshold 0 its runs cover every
// box that overlaps the given one.
//
// The IoU of two boxes is at most the ratio of their areas, and at most their shared width over either width.
// So if b passes t against a, b's area and width lie between t and 1 / t times a's, and b's left edge is less
// than (1 - t) * width(a) to the right of a's, and less than (1 - t) * width(b) to the left. The same holds
// for heights.
//
// Boxes are grouped by area in steps of 4 and by aspect ratio in steps of 64, and each group is bucketed by
// top-left corner on a grid of its own. The rows of a grid are wound around one ring of buckets, so that
// distant boxes cost neither memory nor resolution. At a threshold above 0.97 many boxes can share a corner
// and yet all be kept. Such a crowd is also spread by size: the grid of each fine step of width and height
// starts elsewhere on the ring.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/boxes/box.h"

namespace roiops::cpu {

template <class W>
class BoxBuckets {
 public:
  // All boxes must be proper, and the threshold at most 1. `positions` receives each box's place in the
  // order.
  void build(const Box<W>* boxes, int32_t count, W threshold, int32_t* positions) {
    bound_ = threshold - kMargin;
    const Shape usual = usual_shape(boxes, count);
    // A loop of its own compiles to vector code.
    const auto list_shapes = [=] {
      for (int32_t i = 0; i < count; ++i) positions[i] = shape_of(boxes[i]).number_about(usual);
    };
    list_shapes();
    form_groups(boxes, count, positions);
    const int64_t pairs = fill_buckets(boxes, count, positions, [](const Box<W>&) { return 0; });
    if (pairs > 16 * int64_t{count} && bound_ > 0.97) {
      size_shift_ = 52 + 3 + ilogb(1 - bound_);  // steps of 2 to 8 times the slack
      list_shapes();
      fill_buckets(boxes, count, positions, [&](const Box<W>& box) {
        return ring_offset(size_step(box.x2 - box.x1), size_step(box.y2 - box.y1));
      });
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int32_t i = 0; i < count; ++i) positions[i] = --starts_[uint32_t(positions[i])];
  }

  // The boxes of the rarest shapes come last. Each shape costs every search some time, however few boxes it
  // has, so a caller that is done with those should have them left out.
  int32_t first_rare() const { return first_rare_; }
  void forget_rare() { groups_.erase(groups_.begin() + common_groups_, groups_.end()); }

  // Calls on_run(begin, end) for each run of positions that may pass the threshold against `box`.
  template <class OnRun>
  void near(const Box<W>& box, OnRun on_run) const {
    if (!by_size()) return search(box, 0, on_run);
    if (area(box) < kLeastExactArea) return on_run(0, starts_.back());
    const double width = box.x2 - box.x1, height = box.y2 - box.y1;
    for (uint64_t x = size_step(width * bound_); x <= size_step(width / bound_); ++x) {
      for (uint64_t y = size_step(height * bound_); y <= size_step(height / bound_); ++y)
        search(box, ring_offset(x, y), on_run);
    }
  }

 private:
  // The margin covers the rounding of an IoU, unless both areas are small enough to lose precision.
  static constexpr double kMargin = sizeof(W) == 8 ? 1e-13 : 1e-5;
  static constexpr double kLeastExactArea = sizeof(W) == 8 ? 1e-280 : 1e-30;
  static constexpr int kAreaSteps = 31, kAspectSteps = 7, kShapes = kAreaSteps * kAspectSteps;

  struct Shape {
    int area, aspect;  // in steps

    // Steps very far from the usual ones share the outermost groups, whose ranges then cover them all.
    int number_about(const Shape& usual) const {
      return clamp(area - usual.area + kAreaSteps / 2, 0, kAreaSteps - 1) * kAspectSteps +
             clamp(aspect - usual.aspect + kAspectSteps / 2, 0, kAspectSteps - 1);
    }
  };

  static Shape shape_of(const Box<W>& box) {
    const auto eighths_of_log2 = [](W value) {
      using Bits = std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>;
      return static_cast<uint32_t>(bit_cast<Bits>(value) >> (sizeof(W) == 8 ? 49 : 20));
    };
    const uint32_t aspect =
        48 * 512 + 24 + eighths_of_log2(box.x2 - box.x1) - eighths_of_log2(box.y2 - box.y1);
    return {static_cast<int>(eighths_of_log2(area(box)) / 16), static_cast<int>(aspect / 48)};
  }

  // Estimates the median area and aspect ratio from a sample.
  static Shape usual_shape(const Box<W>* boxes, int64_t count) {
    constexpr int kSamples = 9;
    int areas[kSamples] = {}, aspects[kSamples] = {};
    for (int i = 0; i < kSamples && count > 0; ++i) {
      const Shape shape = shape_of(boxes[(2 * i + 1) * count / (2 * kSamples)]);
      areas[i] = shape.area, aspects[i] = shape.aspect;
    }
    std::sort(areas, areas + kSamples), std::sort(aspects, aspects + kSamples);
    return {areas[kSamples / 2], aspects[kSamples / 2]};
  }

  void form_groups(const Box<W>* boxes, int32_t count, const int32_t* shapes) {
    bool present[kShapes] = {};
    for (int32_t i = 0; i < count; ++i) present[shapes[i]] = true;
    groups_.reserve(std::count(present, present + kShapes, true));
    for (int shape = 0; shape < kShapes; ++shape) {
      if (present[shape]) group_of_shape_[shape] = &groups_.emplace_back(shape);
    }
    for (int32_t i = 0; i < count; ++i) group_of_shape_[shapes[i]]->add(boxes[i]);
    std::sort(groups_.begin(), groups_.end(),
              [](const Group& a, const Group& b) { return a.count > b.count; });
    for (Group& group : groups_) group_of_shape_[group.shape] = &group;
    while (first_rare_ < count - count / 16) first_rare_ += groups_[common_groups_++].count;
  }

  // Replaces each box's shape by its bucket and counts it there. Returns how many pairs of boxes share one.
  template <class OffsetOf>
  int64_t fill_buckets(const Box<W>* boxes, int32_t count, int32_t* slots, OffsetOf offset_of) {
    double widths = 0, heights = 0;
    for (int32_t i = 0; i < common_groups_; ++i) widths += groups_[i].x.total, heights += groups_[i].y.total;
    int64_t buckets = 0, pairs = 0;
    for (Group& group : groups_)
      buckets = group.lay_out(buckets, bound_, widths / first_rare_, heights / first_rare_, by_size());
    starts_.assign(buckets + 1, 0);
    for (int32_t i = 0; i < count; ++i)
      slots[i] = group_of_shape_[slots[i]]->bucket_of(boxes[i], offset_of(boxes[i]));
    for (int32_t i = 0; i < count; ++i) pairs += starts_[uint32_t(slots[i])]++;
    return pairs;
  }

  bool by_size() const { return size_shift_ > 0; }
  uint64_t size_step(double length) const { return bit_cast<uint64_t>(length) >> size_shift_; }

  // The offset on the ring of the boxes with these steps of width and height.
  static uint64_t ring_offset(uint64_t x, uint64_t y) {
    return (x * 0xc13fa9a902a6328f + y * 0x91e10da5c79e7b1d) >> 32;
  }

  template <class OnRun>
  void search(const Box<W>& box, uint64_t ring_offset, OnRun on_run) const {
    const double size = area(box), width = box.x2 - box.x1, height = box.y2 - box.y1;
    const double bound = size < kLeastExactArea ? -kMargin : bound_,
                 growth = bound > 0 ? 1 / bound : INFINITY;
    for (const Group& group : groups_) {
      if (!(group.areas.within(size, bound) & group.x.lengths.within(width, bound) &
            group.y.lengths.within(height, bound))) {
        continue;
      }
      const Run columns = group.x.reach(box.x1, width, 1 - bound, growth);
      const Run rows = group.y.reach(box.y1, height, 1 - bound, growth);
      if (columns.count <= 0 || rows.count <= 0) continue;
      const int32_t* starts = &starts_[group.first_bucket];
      if (double(rows.count) * double(columns.count) >= double(group.buckets)) {
        on_run(starts[0], starts[group.buckets]);
        continue;
      }
      for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
        const int64_t first = group.on_ring(row, columns.first + ring_offset), end = first + columns.count;
        on_run(starts[first], starts[lesser(end, group.buckets)]);
        if (end > group.buckets) on_run(starts[0], starts[end - group.buckets]);
      }
    }
  }

  struct Range {
    W low = INFINITY, high = -INFINITY;

    void add(W value) { low = lesser(low, value), high = greater(high, value); }

    // Whether it reaches between `bound` and 1 / `bound` times `value`.
    int within(double value, double bound) const { return (high >= value * bound) & (low * bound <= value); }
  };

  struct Run {
    int64_t first, count;
  };

  struct Axis {
    Range edges, lengths;
    double total = 0, per_pixel = 0;

    void add(W from, W to) { edges.add(from), lengths.add(to - from), total += to - from; }

    // How many times a length goes into the span of the boxes.
    double span_in(double length) const { return (double(edges.high) - edges.low) / length + 1; }

    // Returns the number of steps.
    int64_t lay_out(double step) {
      per_pixel = clamp(1 / step, 1e-300, 1e300);
      return step_of(edges.high) - step_of(edges.low) + 1;
    }

    // The result never falls as `position` rises, which is all that `reach` needs of the rounding.
    int64_t step_of(double position) const {
      return static_cast<int64_t>(clamp(position * per_pixel, -0x1p60, 0x1p60));
    }

    Run reach(double from, double length, double slack, double growth) const {
      const double longest = lesser<double>(lengths.high, length * growth);
      const int64_t first = step_of(greater<double>(edges.low, from - slack * longest));
      return {first, step_of(lesser<double>(edges.high, from + slack * length)) - first + 1};
    }
  };

  struct Group {
    Range areas;
    Axis x, y;
    int32_t count = 0, shape;
    int64_t first_bucket = 0, buckets = 1;  // a power of two
    uint64_t row_pitch = 0;

    explicit Group(int32_t number) : shape(number) {}

    void add(Box<W> box) {
      x.add(box.x1, box.x2);
      y.add(box.y1, box.y2);
      areas.add(area(box));
      ++count;
    }

    // Takes the mean sides of the common boxes, and returns the bucket after this group's last.
    int64_t lay_out(int64_t first, double bound, double usual_width, double usual_height, bool by_size) {
      const double width = x.total / count, height = y.total / count, slack = 1 - bound;
      // At a low threshold much larger boxes search here too, so cells grow as far as they stay sparse.
      const double room =
          sqrt(lesser(x.span_in(width) * y.span_in(height) / count, 0.25 / greater(bound, 1e-30)));
      // A row of cells is one run however finely it is cut, so cells are narrow and tall.
      const int64_t columns = x.lay_out(0.5 * slack * greater(width, lesser(usual_width, room * width)));
      const int64_t rows = y.lay_out(2 * slack * greater(height, lesser(usual_height, room * height)));
      const double cells = double(columns) * double(rows);
      while (buckets < count && (buckets < cells || by_size)) buckets *= 2;
      // Where the rows do not fit end to end, the golden ratio spreads any stretch of them evenly.
      row_pitch = cells <= buckets ? columns : static_cast<int64_t>(0.6180339887 * buckets) | 1;
      first_bucket = first;
      return first + buckets;
    }

    int64_t on_ring(uint64_t row, uint64_t column) const {
      return (row * row_pitch + column) & (buckets - 1);
    }

    int32_t bucket_of(const Box<W>& box, uint64_t ring_offset) const {
      return static_cast<int32_t>(first_bucket + on_ring(y.step_of(box.y1), x.step_of(box.x1) + ring_offset));
    }
  };

  double bound_ = 0;  // a little under the threshold
  int32_t first_rare_ = 0, common_groups_ = 0, size_shift_ = 0;
  std::vector<Group> groups_;       // by falling count
  Group* group_of_shape_[kShapes];  // while building
  std::vector<int32_t> starts_;     // each bucket's first position, then the end
};

}  // namespace roiops::cpu
