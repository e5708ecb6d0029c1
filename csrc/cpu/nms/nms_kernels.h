// What passes between NMS and its vector kernels.
#pragma once

#include "cpu/boxes/box_columns.h"
#include "cpu/instruction_sets.h"

namespace roiops::cpu {

// A box's place in the order of scores, as wide as its coordinates.
template <class W>
using Rank = std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>;
template <class W>
constexpr Rank<W> kDecided = ~Rank<W>{0};

// `Shape` is Box or PreparedBox.
template <template <class> class Shape>
constexpr bool kRotated = std::is_same_v<Shape<float>, PreparedBox<float>>;

// A box as the op is given it.
template <template <class> class Shape, class W>
using Given = std::conditional_t<kRotated<Shape>, RotatedBox<W>, Box<W>>;

// If the rounded IoU of rotated boxes passes `threshold`, their true one passes this.
ROIOPS_INLINE double surely_below(double threshold) { return threshold - 2e-4; }

// Boxes whose IoU passes `bound` still overlap when shrunk to this share of their sides. See RotatedBuckets.
ROIOPS_INLINE double shrink_factor(double bound) { return (1 - bound) / (1 + bound); }

// Asks about one box's neighbours: the undecided boxes that it overlaps by more than the threshold.
template <template <class> class Shape, class W>
struct NeighbourQuery {
  Shape<W*> boxes;
  Rank<W>* ranks;  // kDecided once a box is kept or dropped
  W threshold;
  int32_t position;        // of the box
  const int32_t* vectors;  // the first position of each vector that may hold a neighbour
  int64_t vector_count;
  void* scratch;  // a vector for each
};

// Up to this many vectors of boxes, testing every pair is quicker than searching for neighbours.
template <template <class> class Shape>
constexpr int32_t kAllPairsVectors = kRotated<Shape> ? 32 : 64;

template <template <class> class Shape, class W>
struct NmsKernels {
  // Returns the best rank among the box and its neighbours. If that is its own, it marks them all as decided.
  Rank<W> (*keep_if_best)(const NeighbourQuery<Shape, W>& query);
  // Runs all of NMS on a few boxes, given by falling score. It lists at most `limit` kept ones, and returns
  // how many.
  int32_t (*all_pairs)(const Given<Shape, W>* boxes, int32_t count, W threshold, int64_t limit,
                       int32_t* kept);
};

struct AllNmsKernels : NmsKernels<Box, float>,
                       NmsKernels<Box, double>,
                       NmsKernels<PreparedBox, float>,
                       NmsKernels<PreparedBox, double> {};

ROIOPS_KERNEL_TABLE(AllNmsKernels, kNmsKernels, nms_kernels)

}  // namespace roiops::cpu
