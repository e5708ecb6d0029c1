// What passes between NMS and its vector kernels.
#pragma once

#include "cpu/kernels.h"

namespace roiops::cpu {

// A box's place in the order of scores, as wide as its coordinates.
template <class W>
using Rank = std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>;
template <class W>
constexpr Rank<W> kDecided = ~Rank<W>{0};

// One box against its rivals: the undecided boxes that it overlaps too much.
template <class W>
struct Contest {
  BoxColumns<W> boxes;
  Rank<W>* ranks;  // kDecided once a box is kept or dropped
  W threshold;
  int32_t position;        // of the box
  const int32_t* vectors;  // the first position of each vector that may hold a rival
  int64_t vector_count;
  void* scratch;  // a vector for each
};

// Up to this many vectors of boxes, testing every pair is quicker than searching for neighbours.
constexpr int32_t kSweptVectors = 64;

template <class W>
struct NmsKernels {
  // Returns the best rank among the box and its rivals. If that is its own, marks them all as decided.
  Rank<W> (*contest)(const Contest<W>& contest);
  // All of NMS for a few boxes, given by falling score. Lists at most `limit` kept ones, and returns how
  // many.
  int32_t (*sweep)(const Box<W>* boxes, int32_t count, W threshold, int64_t limit, int32_t* kept);
};

ROIOPS_KERNEL_TABLE(NmsKernels<float>, kNmsOfFloat, nms_of_float)
ROIOPS_KERNEL_TABLE(NmsKernels<double>, kNmsOfDouble, nms_of_double)

}  // namespace roiops::cpu
