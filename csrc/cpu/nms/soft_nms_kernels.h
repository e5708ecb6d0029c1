// What passes between Soft-NMS and its vector kernels.
#pragma once

#include "common/nms/soft_nms.h"
#include "cpu/boxes/box_columns.h"
#include "cpu/instruction_sets.h"

namespace roiops::cpu {

// The candidates by position, padded to whole vectors. One that is taken, or is padding, scores NaN.
template <class W>
struct SoftCandidates {
  Decay<W> decay;
  BoxColumns<W> boxes;
  W* scores;
  RankKey<W>* indices;  // in the input
};

// A key that rises as the score falls, and then with the index, which is its low 32 bits.
template <class W>
using SortKey = std::conditional_t<sizeof(W) == 8, __int128, int64_t>;

template <class W>
ROIOPS_INLINE SortKey<W> sort_key(W score, uint32_t index) {
  return rank_key(score) * (SortKey<W>{1} << 32) + index;
}

// The positions of one class.
struct ClassRange {
  int32_t begin, end;
};

template <class W>
struct SoftNmsKernels {
  // Lets the box at `position` decay the members in the vectors of the given numbers.
  void (*decay)(const SoftCandidates<W>& candidates, int32_t position, ClassRange members,
                const int32_t* vectors, int32_t count);
  // Returns the key of a vector's best score, or that of NaN if none is above the threshold.
  SortKey<W> (*best)(const SoftCandidates<W>& candidates, int32_t vector);
};

ROIOPS_KERNEL_TABLE(SoftNmsKernels<float>, kSoftNmsOfFloat, soft_nms_of_float)
ROIOPS_KERNEL_TABLE(SoftNmsKernels<double>, kSoftNmsOfDouble, soft_nms_of_double)

}  // namespace roiops::cpu
