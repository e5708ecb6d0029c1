// Work runs on the OpenMP pool that torch has already started. Clang's OpenMP keeps a second pool beside
// torch's, and a compiler without OpenMP gives one thread.
//
// A fork copies GNU OpenMP's record of the pool but not its threads, and a parallel region would wait for
// them for ever. So a forked process, which cannot tell whether its parent had a pool, starts threads for
// each call.
#include "cpu/parallel.h"

#include <pthread.h>
#include <stdio.h>

#include <thread>
#include <vector>

namespace roiops::cpu {
namespace {

// Linux flags a process that was forked and has not called exec since.
bool forked_before_loading() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  char status[256] = {};
  if (FILE* file = fopen("/proc/self/stat", "r")) {
    status[fread(status, 1, sizeof status - 1, file)] = 0;
    fclose(file);
  }
  const char* after_name = strrchr(status, ')');
  unsigned flags = 0;
  return after_name && sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         (flags & kForkedWithoutExec);
}

bool forked = forked_before_loading();
[[maybe_unused]] const int watching = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void on_threads(int threads, int64_t useful, const std::function<void()>& work) {
  if (!forked) {
#pragma omp parallel num_threads(threads)
    work();
    return;
  }
  std::vector<std::thread> others;
  try {
    for (int i = 1; i < threads && i < useful; ++i) others.emplace_back(work);
  } catch (const std::exception&) {  // the threads that did start share the work
  }
  work();
  for (std::thread& other : others) other.join();
}

}  // namespace roiops::cpu
