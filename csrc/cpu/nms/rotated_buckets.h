// A spatial index of rotated boxes, built on BoxBuckets. It orders them so that all boxes whose IoU with a
// given one can pass a threshold t lie in a few short runs.
//
// Shrink two boxes about their centres to (1 - t) / (1 + t) of their sides. If a line separates the shrunken
// boxes, at most t / (1 + t) of each box lies beyond it, so the IoU is at most t. Boxes are therefore
// bucketed by the bounds of their shrunken forms. Upright bounds fit thin diagonal boxes badly, so thin boxes
// are first sorted by direction into at most 32 groups, each with axes of its own. Thin boxes overlap much
// only if they are nearly parallel, so a search skips the groups that cross it too steeply.
#pragma once

#include "cpu/nms/box_buckets.h"
#include "cpu/nms/nms_kernels.h"
#include "cpu/sort.h"

namespace roiops::cpu {

template <class W>
class RotatedBuckets {
 public:
  // No box may be empty. `positions` receives each box's place in the order.
  void build(const PreparedBox<W>* boxes, int32_t count, W threshold, int32_t* positions) {
    bound_ = surely_below(threshold), shrink_ = shrink_factor(bound_);
    // The thin boxes come first, by direction, and then the rest.
    const std::vector<int32_t> order = sorted_indices(count, [&](int32_t i) {
      if (!is_thin(boxes[i])) return kDirections;
      const double half_turns = boxes[i].degrees / 180.0 + (is_tall(boxes[i]) ? 0.5 : 0);
      return static_cast<int32_t>((half_turns - floor(half_turns)) * (kDirections - 1));
    });
    const int32_t thin = std::count_if(boxes, boxes + count, is_thin);
    for (int32_t begin = 0, end; begin < thin; begin = end) {
      end = begin + group_size(boxes, &order[begin], thin - begin, thin);
      groups_.push_back({begin, end, direction(boxes[order[begin + (end - begin) / 2]])});
    }
    if (thin < count) groups_.push_back({thin, count, {1, 0}});
    buckets_.resize(groups_.size());
    std::vector<Box<W>> shrunk(count);
    std::vector<int32_t> places(count);
    for (size_t s = 0; s < groups_.size(); ++s) {
      DirectionGroup& group = groups_[s];
      for (int32_t i = group.begin; i < group.end; ++i) {
        group.add(boxes[order[i]]);
        shrunk[i] = shrunk_bounds(boxes[order[i]], group.axes);
      }
      buckets_[s].build(&shrunk[group.begin], group.end - group.begin, 0, &places[group.begin]);
      for (int32_t i = group.begin; i < group.end; ++i) positions[order[i]] = group.begin + places[i];
    }
  }

  int32_t first_rare() const {
    return groups_.empty() ? 0 : groups_.back().begin + buckets_.back().first_rare();
  }
  void forget_rare() {
    if (!buckets_.empty()) buckets_.back().forget_rare();
  }

  // Calls on_run(begin, end) for each run of positions that may pass the threshold against `box`.
  template <class OnRun>
  void near(const PreparedBox<W>& box, OnRun on_run) const {
    const double own = aspect(box), squared = greater(bound_, 0.0) * bound_;
    const Rotation<double> along = direction(box);
    for (size_t s = 0; s < groups_.size(); ++s) {
      const DirectionGroup& group = groups_[s];
      // The shared area is at most both thicknesses over the sine of the angle between the boxes, and at most
      // one's thickness times the other's diagonal. It must pass t times the geometric mean of the areas.
      const double sine = greater(0.0, sine_between(along, group.axes) - group.spread - 1e-6);
      if ((sine * sine * squared * own * group.least_aspect > 1) | (squared * own > group.most_aspect + 1) |
          (squared * group.least_aspect > own + 1)) {
        continue;
      }
      buckets_[s].near(shrunk_bounds(box, group.axes),
                       [&](int32_t begin, int32_t end) { on_run(group.begin + begin, group.begin + end); });
    }
  }

 private:
  static constexpr int32_t kDirections = 1 << 21;
  static constexpr double kFar = sizeof(W) == 8 ? 1e130 : 1e14;  // its square and that of its inverse fit W

  static bool is_tall(const PreparedBox<W>& box) { return box.half_height > box.half_width; }
  static bool is_thin(const PreparedBox<W>& box) {
    return greater(box.half_width, box.half_height) > 12 * lesser(box.half_width, box.half_height);
  }
  static double aspect(const PreparedBox<W>& box) {
    return double(greater(box.half_width, box.half_height)) / lesser(box.half_width, box.half_height);
  }

  // The direction of the long side.
  static Rotation<double> direction(const PreparedBox<W>& box) {
    return is_tall(box) ? Rotation<double>{-box.sin, box.cos} : Rotation<double>{box.cos, box.sin};
  }

  static double sine_between(Rotation<double> a, Rotation<double> b) {
    return fabs(a.cos * b.sin - a.sin * b.cos);
  }

  // Returns how many of the `left` boxes that `order` lists make the next group. Each group that a search
  // cannot skip costs it time, so groups are few, and fewer where a low threshold lets boxes at a wide angle
  // suppress each other.
  int32_t group_size(const PreparedBox<W>* boxes, const int32_t* order, int32_t left, int32_t thin) const {
    int32_t size = lesser(left, greater(32, thin / 32));
    for (const Rotation<double> start = direction(boxes[order[0]]); size < left; ++size) {
      const PreparedBox<W>& box = boxes[order[size]];
      const double slant = sine_between(start, direction(box)) * aspect(box);  // in thicknesses
      const bool after_gap = sine_between(direction(boxes[order[size - 1]]), direction(box)) > 0.05;
      if (slant > 2 && (slant * bound_ > 1 || size > thin / 4 || after_gap)) break;
    }
    return size;
  }

  // Gives the bounds of the shrunken box along the given axes, at a quarter of the scale. They are a little
  // too large, and are proper whatever the box's size and place.
  Box<W> shrunk_bounds(const PreparedBox<W>& box, Rotation<double> axes) const {
    const double c = fabs(box.cos * axes.cos + box.sin * axes.sin) + 1e-6;
    const double s = sine_between({box.cos, box.sin}, axes) + 1e-6;
    const double x = 0.25 * box.x, y = 0.25 * box.y;  // at this scale no sum overflows
    const double a = 0.25 * shrink_ * box.half_width, b = 0.25 * shrink_ * box.half_height;
    const double error_bound = (fabs(x) + fabs(y)) * (sizeof(W) == 8 ? 1e-15 : 2e-7) + 1 / kFar;
    const double across = a * c + b * s + error_bound, down = a * s + b * c + error_bound;
    const double u = x * axes.cos - y * axes.sin, v = x * axes.sin + y * axes.cos;
    return {W(clamp(u - across, -2 * kFar, kFar)), W(clamp(v - down, -2 * kFar, kFar)),
            W(clamp(u + across, -kFar, 2 * kFar)), W(clamp(v + down, -kFar, 2 * kFar))};
  }

  struct DirectionGroup {
    int32_t begin, end;  // positions
    Rotation<double> axes;
    double spread = 0;  // the largest sine between a box and the axes
    double least_aspect = INFINITY, most_aspect = 1;

    void add(const PreparedBox<W>& box) {
      spread = greater(spread, sine_between(direction(box), axes));
      least_aspect = lesser(least_aspect, aspect(box)), most_aspect = greater(most_aspect, aspect(box));
    }
  };

  double bound_ = 0, shrink_ = 1;
  std::vector<DirectionGroup> groups_;
  std::vector<BoxBuckets<W>> buckets_;  // one for each group
};

}  // namespace roiops::cpu
