#include "cpu/instruction_sets.h"

#include <atomic>
#include <stdexcept>

#include "cpu/kernels.h"

namespace roiops::cpu {

#define ROIOPS_DECLARE(isa)    \
  namespace isa {              \
  extern const Kernels kTable; \
  }
ROIOPS_DECLARE(baseline)
ROIOPS_DECLARE(avx2)
ROIOPS_DECLARE(avx512)
#ifdef ROIOPS_EXTRA_ISA
ROIOPS_DECLARE(ROIOPS_EXTRA_ISA)
#endif

namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> tables{&baseline::kTable};
#ifdef ROIOPS_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2")) {
    tables.push_back(&avx2::kTable);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      tables.push_back(&avx512::kTable);
    }
  }
#endif
#ifdef ROIOPS_EXTRA_ISA  // a copy that needs no special instructions, for tests
  tables.push_back(&ROIOPS_EXTRA_ISA::kTable);
#endif
  return tables;
}

std::atomic<const Kernels*> selected{runnable().back()};

}  // namespace

const Kernels& kernels() { return *selected; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* table : runnable()) names.push_back(table->name);
  return names;
}

void select_instruction_set(const std::string& name) {
  for (const Kernels* table : runnable()) {
    if (name == table->name) {
      selected = table;
      return;
    }
  }
  throw std::invalid_argument("name must be an instruction set that this processor runs, got " + name);
}

}  // namespace roiops::cpu
