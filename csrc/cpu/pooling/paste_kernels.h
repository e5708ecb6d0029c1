// The vector kernel of `paste_masks`.
#pragma once

#include "common/pooling/paste_masks.h"
#include "cpu/instruction_sets.h"
#include "cpu/memory.h"

namespace roiops::cpu {

struct PasteKernels {
  // Writes the image rows from `top` up to `bottom` of one mask.
  void (*rows)(const PasteMasks& p, int64_t index, int top, int bottom, Scratch& scratch);
};

ROIOPS_KERNEL_TABLE(PasteKernels, kPaste, paste_kernels)

}  // namespace roiops::cpu
