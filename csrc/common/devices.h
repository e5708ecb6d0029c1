// Where a kernel runs. Each op's header declares its two entry points, which differ in their last argument.
#pragma once

#include <stddef.h>

#include <atomic>

namespace roiops::cpu {

// The largest number of threads that a call may use.
struct Threads {
  int count;

  operator int() const { return count; }
};

}  // namespace roiops::cpu

namespace roiops::cuda {

// An entry point queues its kernels on this stream of the thread's current device, and does not wait for
// them.
using Stream = void*;

// Gives memory, aligned to 16 bytes, that lasts until the stream has done what the call queues.
// It is no std::function, because nvcc would parse that header again for every file and architecture.
struct Allocate {
  void* (*function)(void* context, size_t bytes);
  void* context;

  void* operator()(size_t bytes) const { return function(context, bytes); }
};

struct Queue {
  Stream stream;
  bool ordered;  // whether sums must be deterministic
  Allocate allocate;

  operator Stream() const { return stream; }
};

// Pooling has kernels whose blocks share work and kernels that give each element a thread. It chooses by the
// sizes in cuda/tuning.cuh, but tests and timings may overrule that.
enum class PoolingPath { kChosen, kBlocks, kElements };
inline std::atomic<PoolingPath> pooling_path{PoolingPath::kChosen};

}  // namespace roiops::cuda
