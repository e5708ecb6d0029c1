// The vector kernels lie in simd/ folders, and use the vector extensions of GCC and Clang. They are compiled
// for the baseline (SSE2 or NEON), AVX2 and AVX-512, each in its own namespace, and the widest set that the
// processor runs is used. All other CPU code is compiled for the baseline. It plans the work, and reaches the
// vector kernels through tables of function pointers.
#pragma once

#include <string>
#include <vector>

// Expands X(namespace, ...) for each set that was built, from the narrowest. The tests' module has its own
// set.
#if defined(ROIOPS_X86)
#define ROIOPS_EACH_SET(X, ...) X(baseline, __VA_ARGS__) X(avx2, __VA_ARGS__) X(avx512, __VA_ARGS__)
#elif defined(ROIOPS_TEST_ISA)
#define ROIOPS_EACH_SET(X, ...) X(ROIOPS_TEST_ISA, __VA_ARGS__)
#else
#define ROIOPS_EACH_SET(X, ...) X(baseline, __VA_ARGS__)
#endif

#define ROIOPS_DECLARE_TABLE(set, Type, table) \
  namespace set {                              \
  extern const Type table;                     \
  }
#define ROIOPS_LIST_TABLE(set, table) &set::table,

// Declares the `table` that a file in simd/ defines, and `function()`, which gives the copy in use.
#define ROIOPS_KERNEL_TABLE(Type, table, function)                                        \
  ROIOPS_EACH_SET(ROIOPS_DECLARE_TABLE, Type, table)                                      \
  inline const Type& function() {                                                         \
    static constexpr const Type* kCopies[] = {ROIOPS_EACH_SET(ROIOPS_LIST_TABLE, table)}; \
    return *kCopies[selected_set()];                                                      \
  }

namespace roiops::cpu {

// The index of the set in use, which is the widest that this processor runs unless another was selected.
int selected_set();

struct InstructionSet {
  const char* name;
  int vector_bytes;
};

ROIOPS_KERNEL_TABLE(InstructionSet, kInstructionSet, instruction_set)

// The names of the sets that this processor runs.
std::vector<std::string> instruction_sets();
void select_instruction_set(const std::string& name);

}  // namespace roiops::cpu
