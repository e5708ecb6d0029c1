#include "cpu/instruction_sets.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace roiops::cpu {
namespace {

constexpr const InstructionSet* kSets[] = {ROIOPS_EACH_SET(ROIOPS_LIST_TABLE, kInstructionSet)};

int runnable_sets() {
#ifdef ROIOPS_X86
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) {
    return 2;
  }
#endif
  return std::size(kSets);
}

std::atomic<int> selected{runnable_sets() - 1};

}  // namespace

int selected_set() { return selected; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (int set = 0; set < runnable_sets(); ++set) names.push_back(kSets[set]->name);
  return names;
}

void select_instruction_set(const std::string& name) {
  const std::vector<std::string> names = instruction_sets();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end())
    throw std::invalid_argument("name must be an instruction set that this processor runs, got " + name);
  selected = found - names.begin();
}

}  // namespace roiops::cpu
