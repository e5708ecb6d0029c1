// Kernels with known faults, to show that the emulator finds them.
#include <stdexcept>
#include <string>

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
  kMisalignedLoad,
  kVoteForBarrier,
  kUnwrittenShared,
  kNoReleaseFence,
  kNoAcquireFence,
  kNoBarrierBeforeSignal,
  kNoBarrierAfterWait,
  kPlainSignal,
  kNoSignal,
  kOverlappingBytes,
  kOverwrittenInput,
  kReturnedStruct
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
  if (fault != kNoWarpBarrier && fault != kVoteForBarrier) __syncwarp();
  if (fault == kVoteForBarrier) __ballot_sync(kAllLanes, true);
  if (fault == kMisalignedLoad) out[0] = reinterpret_cast<Pack<int, 4>*>(out + 1)->at[0];
  out[threadIdx.x] = values.at[fault == kUnwrittenShared ? 9 : slot];
}

struct Mailbox {
  unsigned tickets, sent;
  uint8_t bytes[kThreads];
  Values values;
};

__device__ __forceinline__ Values filled_with(int value) {
  Values values;
  for (int& each : values.at) each = value;
  return values;
}

// The first block to start waits until the second has passed `out` through the mailbox, so both must be
// resident.
__global__ void hand_over(int fault, Mailbox* box, int* out) {
  ROIOPS_SHARED(unsigned, ticket);
  if (threadIdx.x == 0) ticket = atomicAdd(&box->tickets, 1u);
  __syncthreads();
  if (ticket == 1) {
    box->bytes[fault == kOverlappingBytes ? threadIdx.x / 2 : threadIdx.x] = out[threadIdx.x];
    if (fault == kReturnedStruct) box->values = filled_with(threadIdx.x);
    if (fault != kNoBarrierBeforeSignal) __syncthreads();
    if (threadIdx.x > 0) return;
    if (fault != kNoReleaseFence) __threadfence();
    if (fault == kPlainSignal) box->sent = 1;
    if (fault != kPlainSignal && fault != kNoSignal) atomicAdd(&box->sent, 1u);
  } else {
    if (fault == kOverwrittenInput) out[threadIdx.x] = 100;
    if (threadIdx.x == 0) {
      while (!*static_cast<volatile unsigned*>(&box->sent)) continue;
      if (fault != kNoAcquireFence) __threadfence();
    }
    if (fault != kNoBarrierAfterWait) __syncthreads();
    out[threadIdx.x] = box->bytes[threadIdx.x];
  }
}

__global__ void hoard() {
  ROIOPS_SHARED(Huge, huge);
  huge.bytes[threadIdx.x] = 0;
}

}  // namespace

// `out` holds 64 zeros. `blocks` adds the kernel that needs two at once. Returns the launch's error, or an
// empty text.
extern "C" __attribute__((visibility("default"))) const char* run_planted_fault(int fault, int* out,
                                                                                bool blocks) {
  static std::string error;
  error.clear();
  try {
    if (fault == kTooMuchShared) launch(hoard, 1, kThreads, nullptr);
    launch(broadcast, 1, fault == kTooManyThreads ? 2048 : kThreads, nullptr, fault, out);
    Mailbox box{};
    if (blocks) launch(hand_over, 2, kThreads, nullptr, fault, &box, out);
  } catch (const std::runtime_error& failure) {
    error = failure.what();
  }
  return error.c_str();
}
