// What passes between the IoU of rotated boxes and its vector kernels.
#pragma once

#include "common/boxes/box_iou_rotated.h"
#include "cpu/instruction_sets.h"

namespace roiops::cpu {

// Pairs of one image. If the boxes are paired, its rows count the pairs.
struct PairTile {
  int64_t image, begin_row, end_row, begin_column, end_column;
};

struct RotatedKernels {
  void (*overlaps)(const RotatedIou& p, const PairTile& tile);
  void (*gradients)(const RotatedIouGradient& p, const PairTile& tile);  // of whole rows
};

ROIOPS_KERNEL_TABLE(RotatedKernels, kRotatedKernels, rotated_kernels)

}  // namespace roiops::cpu
