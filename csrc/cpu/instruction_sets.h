// simd/ is compiled once for each instruction set. Everything else in this folder is compiled for the
// baseline, plans the work, and reaches the vector kernels through tables.
#pragma once

#include <string>
#include <vector>

// X(namespace, ...) for each set that was built, from the narrowest. The tests' module has its own.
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

// The place of the set in use: the widest that this processor runs, unless another was selected.
int selected_set();

// The names of those that this processor runs.
std::vector<std::string> instruction_sets();
void select_instruction_set(const std::string& name);

}  // namespace roiops::cpu
