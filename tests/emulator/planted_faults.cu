// Kernels with known faults, to show that the emulator finds them.
#include "cuda/launch.cuh"

namespace {

using namespace roiops::cuda;

enum Fault {
  kNone,
  kNoBlockBarrier,
  kNoWarpBarrier,
  kDivergentBarrier,
  kTooMuchShared,
  kTooManyThreads,
  kSharedOverrun,
  kMisalignedLoad
};

constexpr int kThreads = 64;

struct Values {
  int at[kThreads];
};

struct Huge {
  char bytes[49 << 10];
};

// Every thread should write 100: what thread 0 shared with the block, passed on by lane 0 to its warp.
__global__ void broadcast(int fault, int* out) {
  ROIOPS_SHARED(Values, values);
  if (threadIdx.x == 0) values.at[fault == kSharedOverrun ? kThreads + out[0] : 0] = 100;
  if (fault != kNoBlockBarrier && (fault != kDivergentBarrier || threadIdx.x < 40)) __syncthreads();
  const int slot = 1 + threadIdx.x / kWarp;
  if (threadIdx.x % kWarp == 0) values.at[slot] = values.at[0];
  if (fault != kNoWarpBarrier) __syncwarp();
  if (fault == kMisalignedLoad) out[0] = reinterpret_cast<Pack<int, 4>*>(out + 1)->at[0];
  out[threadIdx.x] = values.at[slot];
}

__global__ void hoard() {
  ROIOPS_SHARED(Huge, huge);
  huge.bytes[threadIdx.x] = 0;
}

}  // namespace

// `out` holds 64 zeros. Returns the launch's error, or an empty text.
extern "C" __attribute__((visibility("default"))) const char* run_planted_fault(int fault, int* out) {
  static std::string error;
  error.clear();
  try {
    if (fault == kTooMuchShared) launch(hoard, 1, kThreads, nullptr);
    launch(broadcast, 1, fault == kTooManyThreads ? 2048 : kThreads, nullptr, fault, out);
  } catch (const std::runtime_error& failure) {
    error = failure.what();
  }
  return error.c_str();
}
