// What passes between NMS and its vector kernels.
#pragma once

#include "cpu/boxes/box_columns.h"
#include "cpu/boxes/kernels.h"

namespace roiops::cpu {

// A box's place in the order of scores, as wide as its coordinates.
template <class W>
using Rank = std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>;
template <class W>
constexpr Rank<W> kDecided = ~Rank<W>{0};

// `Shape` is Box or TurnedBox.
template <template <class> class Shape>
constexpr bool kTurned = std::is_same_v<Shape<float>, TurnedBox<float>>;

// A box as the op is given it.
template <template <class> class Shape, class W>
using Given = std::conditional_t<kTurned<Shape>, RotatedBox<W>, Box<W>>;

// If the rounded IoU of rotated boxes passes `threshold`, their true one passes this.
ROIOPS_INLINE double surely_below(double threshold) { return threshold - 2e-4; }

// Boxes whose IoU passes `bound` still overlap when shrunk to this share of their sides. See TurnedBuckets.
ROIOPS_INLINE double core_share(double bound) { return (1 - bound) / (1 + bound); }

// One box against its rivals: the undecided boxes that it overlaps too much.
template <template <class> class Shape, class W>
struct Contest {
  Shape<W*> boxes;
  Rank<W>* ranks;  // kDecided once a box is kept or dropped
  W threshold;
  int32_t position;        // of the box
  const int32_t* vectors;  // the first position of each vector that may hold a rival
  int64_t vector_count;
  void* scratch;  // a vector for each
};

// Up to this many vectors of boxes, testing every pair is quicker than searching for neighbours.
template <template <class> class Shape>
constexpr int32_t kSweptVectors = kTurned<Shape> ? 32 : 64;

template <template <class> class Shape, class W>
struct NmsKernels {
  // Returns the best rank among the box and its rivals. If that is its own, marks them all as decided.
  Rank<W> (*contest)(const Contest<Shape, W>& contest);
  // All of NMS for a few boxes, given by falling score. Lists at most `limit` kept ones, and returns how
  // many.
  int32_t (*sweep)(const Given<Shape, W>* boxes, int32_t count, W threshold, int64_t limit, int32_t* kept);
};

struct AllNmsKernels : NmsKernels<Box, float>,
                       NmsKernels<Box, double>,
                       NmsKernels<TurnedBox, float>,
                       NmsKernels<TurnedBox, double> {};

ROIOPS_KERNEL_TABLE(AllNmsKernels, kNmsKernels, nms_kernels)

}  // namespace roiops::cpu
