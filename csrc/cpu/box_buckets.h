// Orders boxes by size and place, so that all those whose IoU with a given box can pass a threshold t lie
// in a few short runs.
//
// The IoU of two boxes is at most the ratio of their areas, and at most their shared width over either
// width. So if b passes t against a, b's area lies between t and 1 / t times a's, b's left edge is less
// than (1 - t) * width(a) to the right of a's, and less than (1 - t) * width(b) to the left, where
// width(b) < width(a) / t. Likewise for heights. Boxes are grouped by area in steps of 4, and each group is
// bucketed by top-left corner on a grid of its own. The grid wraps around, so that distant boxes cost
// neither memory nor resolution. The runs only ever hold too many boxes, never too few.
#pragma once

#include <algorithm>
#include <vector>

#include "common/boxes.h"

namespace roiops::cpu {

template <class W>
class BoxBuckets {
 public:
  // All boxes must be proper. `positions` receives each one's place in the order.
  void build(const std::vector<Box<W>>& boxes, W threshold, std::vector<int32_t>& positions) {
    // The margin covers the rounding of an IoU, unless areas are small enough to lose precision.
    bound_ = threshold - 1e-3;
    groups_.clear();
    int16_t group_of_step[kSizeSteps];
    std::fill_n(group_of_step, kSizeSteps, -1);
    for (const Box<W>& box : boxes) {
      int16_t& group = group_of_step[size_step(box)];
      if (group < 0) {
        group = static_cast<int16_t>(groups_.size());
        groups_.emplace_back();
      }
      groups_[group].add(box);
      if (area(box) < W(1e-25)) bound_ = -1e-3;
    }
    int64_t buckets = 0;
    for (Group& group : groups_) buckets = group.lay_out(buckets, 1 - bound_);
    starts_.assign(buckets + 1, 0);
    positions.resize(boxes.size());
    for (size_t i = 0; i < boxes.size(); ++i) {
      positions[i] = static_cast<int32_t>(groups_[group_of_step[size_step(boxes[i])]].bucket_of(boxes[i]));
      ++starts_[positions[i]];
    }
    for (int64_t bucket = 0; bucket < buckets; ++bucket) starts_[bucket + 1] += starts_[bucket];
    for (int32_t& position : positions) position = --starts_[position];
  }

  // Calls visit(begin, end) for each run of positions that may pass the threshold against `box`.
  template <class Visit>
  void near(const Box<W>& box, Visit visit) const {
    const double size = area(box), growth = bound_ > 0 ? 1 / bound_ : INFINITY;
    for (const Group& group : groups_) {
      if (group.max_area < size * bound_ || group.min_area * bound_ > size) continue;
      const Run columns = group.x.reach(box.x1, box.x2, 1 - bound_, growth);
      const Run rows = group.y.reach(box.y1, box.y2, 1 - bound_, growth);
      const int64_t end = columns.first + columns.count, wrapped = end - group.x.buckets;
      for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
        const int32_t* starts =
            &starts_[group.first_bucket + (row & (group.y.buckets - 1)) * group.x.buckets];
        visit(starts[columns.first], starts[lesser(end, group.x.buckets)]);
        if (wrapped > 0) visit(starts[0], starts[wrapped]);
      }
    }
  }

 private:
  static constexpr int kSizeSteps = sizeof(W) == 8 ? 1024 : 128;

  // Half the binary exponent of the area.
  static int size_step(const Box<W>& box) {
    using Bits = std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>;
    return static_cast<int>(bit_cast<Bits>(area(box)) >> (sizeof(W) == 8 ? 53 : 24));
  }

  struct Run {
    int64_t first, count;
  };

  struct Axis {
    double low = INFINITY, high = -INFINITY, longest = 0, total = 0;
    double per_pixel = 0;
    int64_t buckets = 1;  // a power of two

    void add(W from, W to) {
      low = lesser<double>(low, from);
      high = greater<double>(high, from);
      longest = greater<double>(longest, to - from);
      total += to - from;
    }

    void lay_out(double bucket_size, int64_t most) {
      per_pixel = clamp(1 / bucket_size, 1e-300, 1e300);
      while (buckets < most && buckets <= (high - low) * per_pixel + 1) buckets *= 2;
    }

    // Never falls as `position` rises, which is all that `reach` needs of the rounding.
    int64_t step_of(double position) const {
      return static_cast<int64_t>(clamp(position * per_pixel, -0x1p60, 0x1p60));
    }

    Run reach(W from, W to, double slack, double growth) const {
      const double length = to - from;
      const int64_t first = step_of(greater(low, from - slack * lesser(longest, length * growth)));
      const int64_t count = step_of(lesser(high, from + slack * length)) - first + 1;
      return count >= buckets ? Run{0, buckets} : Run{first & (buckets - 1), greater<int64_t>(count, 0)};
    }
  };

  struct Group {
    Axis x, y;
    double min_area = INFINITY, max_area = 0;
    int64_t count = 0, first_bucket = 0;

    void add(const Box<W>& box) {
      x.add(box.x1, box.x2);
      y.add(box.y1, box.y2);
      min_area = lesser<double>(min_area, area(box));
      max_area = greater<double>(max_area, area(box));
      ++count;
    }

    // A row of buckets is one run however finely it is cut, so buckets are narrow and tall. Returns the
    // bucket after this group's last.
    int64_t lay_out(int64_t first, double slack) {
      x.lay_out(0.5 * slack * x.total / count, count);
      y.lay_out(2 * slack * y.total / count, count);
      while (x.buckets * y.buckets > 2 * count)
        (x.buckets > 4 * y.buckets || y.buckets == 1 ? x : y).buckets /= 2;
      first_bucket = first;
      return first + x.buckets * y.buckets;
    }

    int64_t bucket_of(const Box<W>& box) const {
      return first_bucket + (y.step_of(box.y1) & (y.buckets - 1)) * x.buckets +
             (x.step_of(box.x1) & (x.buckets - 1));
    }
  };

  double bound_ = 0;  // a little under the threshold
  std::vector<Group> groups_;
  std::vector<int32_t> starts_;  // each bucket's first position, then the end
};

}  // namespace roiops::cpu
