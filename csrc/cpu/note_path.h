// Lets a test see which way a CPU op took. Outside the tests' own build it compiles to nothing.
#pragma once

namespace roiops::cpu {

#ifdef ROIOPS_EMULATED
void note_path(const char* name);  // in tests/emulator/scheduler.cpp
#else
inline void note_path(const char*) {}
#endif

}  // namespace roiops::cpu
