// The build compiles this file once for each instruction set, and sets ROIOPS_ISA and ROIOPS_VECTOR_BYTES.
#include "cpu/instruction_sets.h"

#define ROIOPS_QUOTE(text) #text
#define ROIOPS_NAME(isa) ROIOPS_QUOTE(isa)

namespace roiops::cpu::ROIOPS_ISA {

extern const InstructionSet kInstructionSet{ROIOPS_NAME(ROIOPS_ISA), ROIOPS_VECTOR_BYTES};

}  // namespace roiops::cpu::ROIOPS_ISA
