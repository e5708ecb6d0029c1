// For each kind of box, the rule by which suppression tells that two overlap too much.
//
// A rule makes an `Entry` of a box, and `Staged` holds a block's entries in shared memory. A thread lets it
// `hold` its own entry before comparing. `overlaps_with` gives a bit for each of the `size` staged boxes from
// `first`, at most 32, that is `wanted`, has the label of `mine` and overlaps it too much. With kOneIsEnough
// it may stop at the first. A pass without branches settles nearly all, and then each lane works out its own
// doubtful pairs.
#pragma once

#include "common/nms/select_detections.h"
#include "cuda/boxes/box_pairs.cuh"
#include "cuda/idioms.cuh"

namespace roiops::cuda {

constexpr int kStaged = 256, kUnrolled = 8;

// The OR of term(0) to term(7), as a tree and not a chain.
template <class Term>
__device__ __forceinline__ uint32_t any_of(Term term) {
  return ((term(0) | term(1)) | (term(2) | term(3))) | ((term(4) | term(5)) | (term(6) | term(7)));
}

// The loads are scattered, so a wide one costs no more than a narrow one. A view need not be aligned for it.
template <class W>
__device__ __forceinline__ Box<W> load_box(const Box<W>* box) {
  if (reinterpret_cast<uintptr_t>(box) % alignof(Pack<W, 4>)) return *box;
  const Pack<W, 4> corners = *reinterpret_cast<const Pack<W, 4>*>(box);
  return {corners.at[0], corners.at[1], corners.at[2], corners.at[3]};
}

// The intersections of `mine` with kUnrolled boxes, or at most 0 where there is none. Each step is taken for
// all of them before the next, because there are few other warps to run while one waits for its results.
template <class W>
__device__ __forceinline__ void intersections(const Box<W>& mine, const Box<W>* boxes,
                                              W (&areas)[kUnrolled]) {
  Box<W> common[kUnrolled];
  W heights[kUnrolled];
  each<kUnrolled>([&](int k) { common[k] = boxes[k]; });
  each<kUnrolled>([&](int k) {
    common[k] = {fmax(mine.x1, common[k].x1), fmax(mine.y1, common[k].y1), fmin(mine.x2, common[k].x2),
                 fmin(mine.y2, common[k].y2)};
  });
  each<kUnrolled>([&](int k) { areas[k] = common[k].x2 - common[k].x1; });
  each<kUnrolled>([&](int k) { heights[k] = common[k].y2 - common[k].y1; });
  each<kUnrolled>([&](int k) { areas[k] = fmax(areas[k], W(0)); });
  each<kUnrolled>([&](int k) { areas[k] *= heights[k]; });
}

// A bit for each area that is above the sum of two bounds.
template <class W>
__device__ __forceinline__ uint32_t above(const W (&areas)[kUnrolled], W mine, const W* theirs) {
  W sums[kUnrolled];
  each<kUnrolled>([&](int k) { sums[k] = theirs[k]; });
  each<kUnrolled>([&](int k) { sums[k] += mine; });
  return any_of([&](int k) { return areas[k] > sums[k] ? 1u << k : 0; });
}

template <class W>
struct UprightRule {
  W threshold, least_per_area, most_per_area;

  // IoU > t means intersection > t / (1 + t) * (the sum of the areas). The margins cover every rounding.
  static UprightRule of(double threshold) {
    const double t = lesser(threshold, 1.0), per_area = t < 1e-6 ? 0 : t / (1 + t);
    return {W(threshold), W(0.9999 * per_area), W(1.0001 * per_area)};
  }

  // Two boxes overlap too much if their intersection is above the sum of their `most`, and do not unless it
  // is above the sum of their `least`. Only the narrow band between needs the division.
  struct Entry {
    Box<W> box;
    W least, most;
    int64_t label;
  };

  struct alignas(16) Staged {
    Box<W> boxes[kStaged];
    W leasts[kStaged], mosts[kStaged];
    int64_t labels[kStaged];

    __device__ __forceinline__ void put(int i, const Entry& entry) {
      boxes[i] = entry.box, leasts[i] = entry.least, mosts[i] = entry.most, labels[i] = entry.label;
    }
    __device__ __forceinline__ void hold(const Entry&) {}
  };

  __device__ __forceinline__ bool has_labels(const Nms& p) const { return p.classes; }

  __device__ __forceinline__ Entry entry(const Nms& p, int64_t image, int index) const {
    const int64_t place = image * p.count + index, label = p.classes ? p.classes[place] : 0;
    return entry_of(load_box(static_cast<const Box<W>*>(p.boxes) + place), label);
  }

  __device__ __forceinline__ Entry entry_of(const Box<W>& given, int64_t label) const {
    const Box<W> box = proper_or_point(given);
    const W least = least_per_area * area(box), most = most_per_area * area(box);
    // The margins do not hold near underflow and overflow.
    const bool ordinary = least > W(1e-30) && area(box) < W(1e30);
    return {box, ordinary ? least : 0, ordinary ? most : W(INFINITY), label};
  }

  // Where one bit is enough, one division is cheaper than the upper bounds.
  template <bool kOneIsEnough>
  __device__ __forceinline__ uint32_t overlaps_with(const Entry& mine, const Staged& staged, int first,
                                                    int size, uint32_t wanted, bool has_labels) const {
    uint32_t bits = 0, sure = 0;
    for (int some = 0; some < size; some += kUnrolled) {
      W areas[kUnrolled];
      intersections(mine.box, staged.boxes + first + some, areas);
      const uint32_t near = above(areas, mine.least, staged.leasts + first + some);
      bits |= near << some;
      if (!kOneIsEnough && near) sure |= above(areas, mine.most, staged.mosts + first + some) << some;
    }
    bits &= wanted;
    for (uint32_t doubtful = has_labels ? bits : bits & ~sure; doubtful; doubtful &= doubtful - 1) {
      const int k = __ffs(doubtful) - 1;
      if (staged.labels[first + k] != mine.label ||
          !(sure >> k & 1 || iou(mine.box, staged.boxes[first + k]) > threshold)) {
        bits ^= 1u << k;
      } else if (kOneIsEnough) {
        return 1u << k;
      }
    }
    return bits;
  }
};

// The rule of `select_detections`. A candidate is a pair, whose column is its label.
template <class W>
struct PairRule : UprightRule<W> {
  SelectDetections source;
  Divisor columns;

  static PairRule of(const SelectDetections& source) {
    return {UprightRule<W>::of(source.iou_threshold), source, Divisor::of(source.columns)};
  }

  __device__ __forceinline__ bool has_labels(const Nms&) const { return columns.value > 1; }

  __device__ __forceinline__ auto entry(const Nms&, int64_t image, int index) const {
    ScorePair pair{static_cast<uint32_t>(index), 0};
    pair.column = columns.divmod(pair.row);
    return this->entry_of(box_at(image, pair), pair.column);
  }

  __device__ __forceinline__ Box<W> box_at(int64_t image, ScorePair pair) const {
    if constexpr (std::is_same_v<W, float>) {
      if (source.box_dtype == DType::kFloat16) return widen(box_of<Half>(source, image, pair));
      if (source.box_dtype == DType::kBFloat16) return widen(box_of<BFloat16>(source, image, pair));
    }
    return box_of<W>(source, image, pair);
  }
};

template <class W>
struct RotatedRule {
  W threshold;

  static RotatedRule of(double threshold) { return {W(threshold)}; }

  struct Entry {
    PreparedBox<W> box;
    int64_t label;
  };

  struct Staged {
    AlignedBox<W> around[kStaged];
    PreparedBox<W> boxes[kStaged], own[kStaged];
    int64_t labels[kStaged];

    __device__ __forceinline__ void put(int i, const Entry& entry) {
      around[i].box = bounds(entry.box), boxes[i] = entry.box, labels[i] = entry.label;
    }
    // An overlap needs nearly all the registers, so the thread's own box is read for each.
    __device__ __forceinline__ void hold(const Entry& mine) { own[threadIdx.x] = mine.box; }
  };

  __device__ __forceinline__ bool has_labels(const Nms& p) const { return p.classes; }

  __device__ __forceinline__ Entry entry(const Nms& p, int64_t image, int index) const {
    const int64_t place = image * p.count + index, label = p.classes ? p.classes[place] : 0;
    return {prepare_rotated(static_cast<const RotatedBox<W>*>(p.boxes)[place]), label};
  }

  template <bool kOneIsEnough>
  __device__ __forceinline__ uint32_t overlaps_with(const Entry& mine, const Staged& staged, int first,
                                                    int size, uint32_t wanted, bool has_labels) const {
    uint32_t bits =
        overlap_mask(bounds(staged.own[reread_thread_index()]), staged.around + first, 0, 1, size) & wanted;
    // Labels have a loop of their own, in which no lane waits for another's overlap.
    for (uint32_t near = has_labels ? bits : 0; near; near &= near - 1) {
      const int k = __ffs(near) - 1;
      if (staged.labels[first + k] != mine.label) bits ^= 1u << k;
    }
    for (uint32_t doubtful = bits; doubtful; doubtful &= doubtful - 1) {
      const int k = __ffs(doubtful) - 1;
      if (!(overlap(staged.own[reread_thread_index()], staged.boxes[first + k]) > threshold)) {
        bits ^= 1u << k;
      } else if (kOneIsEnough) {
        return 1u << k;
      }
    }
    return bits;
  }
};

}  // namespace roiops::cuda
