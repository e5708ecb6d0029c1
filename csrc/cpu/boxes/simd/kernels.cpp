// This folder is compiled once per instruction set, with ROIOPS_ISA and ROIOPS_VECTOR_BYTES set by the build.
#include "cpu/boxes/kernels.h"

#include "cpu/boxes/simd/boxes.h"
#include "cpu/boxes/simd/match_boxes.h"

#define ROIOPS_QUOTE(text) #text
#define ROIOPS_NAME(isa) ROIOPS_QUOTE(isa)

namespace roiops::cpu::ROIOPS_ISA {

extern const Kernels kKernels{
    ROIOPS_NAME(ROIOPS_ISA), ROIOPS_VECTOR_BYTES, box_iou, best_of_each_truth, match_boxes,
};

}  // namespace roiops::cpu::ROIOPS_ISA
