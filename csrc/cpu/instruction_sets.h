// Choosing among the instruction sets that were compiled in.
#pragma once

#include <string>
#include <vector>

namespace roiops::cpu {

// Those that this processor runs, narrowest first.
std::vector<std::string> instruction_sets();
void select_instruction_set(const std::string& name);

}  // namespace roiops::cpu
