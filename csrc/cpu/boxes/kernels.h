// An instruction set's name and width, and its kernels for pairs of upright boxes.
#pragma once

#include "common/boxes/match_boxes.h"
#include "cpu/instruction_sets.h"

namespace roiops::cpu {

// Boxes as one array per coordinate, padded with points to whole vectors.
template <class W>
using BoxColumns = Box<W*>;

struct Kernels {
  const char* name;
  int vector_bytes;
  void (*box_iou)(const BoxIou& p, int64_t begin_row, int64_t end_row);
  // Raises `best`, which has an entry for each true box, to its IoUs with the boxes from `begin` to `end`.
  void (*best_of_each_truth)(const MatchBoxes& p, int64_t begin, int64_t end, void* best);
  void (*match_boxes)(const MatchBoxes& p, int64_t begin, int64_t end);
};

ROIOPS_KERNEL_TABLE(Kernels, kKernels, kernels)

}  // namespace roiops::cpu
