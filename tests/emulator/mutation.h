// Switches off one barrier, fence or atomic, by its source line, and records which ones a run reaches.
#pragma once

#include <cuda_runtime.h>

namespace emulator {

// Whether the barrier or fence at this site is removed, or the atomic is made plain.
bool is_mutated(Site site);

}  // namespace emulator
