// Runs a grid on the CPU. Each CUDA thread is a fiber that runs until it meets a barrier or a warp
// collective, and each warp runs as far ahead of the others as the barriers let it. That is the worst
// schedule for a missing barrier, provided that the order of threads is varied too.
#include <cuda_runtime.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "cpu/note_path.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

enum class Order { kForward, kReverse, kRandom };
enum class State { kReady, kAtWarp, kAtBlock, kDone };

constexpr size_t kStackBytes = 64 << 10, kMaxSharedBytes = 48 << 10;
constexpr unsigned kMaxThreads = 1024, kWarp = 32;

struct Context {
  void* registers[5];                 // as __builtin_setjmp saves them
  std::unique_ptr<ucontext_t> entry;  // set until a fiber has started
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack;
  State state;
  int line;
  uint64_t value;
};

std::mutex one_launch_at_a_time;
Order order = Order::kForward;
std::mt19937 shuffler;
cudaError_t next_error = cudaSuccess;
cudaStream_t last_stream = nullptr;
void (*observer)(const void* kernel, const char* name) = nullptr;  // is given one of the two
std::string failure;

Context scheduler;
Fiber fibers[kMaxThreads];
uint64_t exchanged[kMaxThreads];
const std::function<void()>* thread_body;
struct alignas(16) Line {
  char bytes[16];
};
std::vector<Line> shared;  // allocated for each block at its exact size, so that ASan sees overruns

void arrive() {
#ifdef __SANITIZE_ADDRESS__
  const void* stack;
  size_t bytes;
  __sanitizer_finish_switch_fiber(nullptr, &stack, &bytes);
  if (stack != fibers[threadIdx.x].context.stack) scheduler.stack = stack, scheduler.stack_bytes = bytes;
#endif
}

// Not swapcontext, which makes a system call at every switch, and in which ASan wipes what it knows of the
// whole stack.
__attribute__((noinline, no_sanitize_address)) void jump_to(Context& to) {
  if (to.entry) setcontext(to.entry.get());
  __builtin_longjmp(to.registers, 1);
}

__attribute__((noinline, no_sanitize_address)) void switch_to(Context& from, Context& to) {
  if (__builtin_setjmp(from.registers)) return arrive();
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
#endif
  jump_to(to);
}

void wait(State state, int line) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  fiber.line = line;
  switch_to(fiber.context, scheduler);
}

// A fiber serves the same thread of block after block.
void serve() {
  arrive();
  fibers[threadIdx.x].context.entry.reset();
  for (;;) {
    (*thread_body)();
    wait(State::kDone, 0);
  }
}

void create(Fiber& fiber) {
  fiber.stack.reset(new char[kStackBytes]);
  fiber.context.stack = fiber.stack.get();
  fiber.context.stack_bytes = kStackBytes;
  fiber.context.entry = std::make_unique<ucontext_t>();
  getcontext(fiber.context.entry.get());
  fiber.context.entry->uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(fiber.context.entry.get(), serve, 0);
}

std::vector<unsigned> in_order(unsigned count) {
  std::vector<unsigned> sequence(count);
  std::iota(sequence.begin(), sequence.end(), 0u);
  if (order == Order::kReverse) std::reverse(sequence.begin(), sequence.end());
  if (order == Order::kRandom) std::shuffle(sequence.begin(), sequence.end(), shuffler);
  return sequence;
}

// If any of these threads waits in `state`, all must, on the same line. Returns whether it released them.
bool release(Fiber* first, unsigned count, State state) {
  const Fiber* waiting = std::find_if(first, first + count, [&](const Fiber& f) { return f.state == state; });
  if (waiting == first + count) return false;
  const int line = waiting->line;
  if (!std::all_of(first, first + count,
                   [&](const Fiber& f) { return f.state == state && f.line == line; })) {
    failure = "divergent barrier: not every thread reached line " + std::to_string(line);
    return false;
  }
  for (Fiber* fiber = first; fiber != first + count; ++fiber) {
    fiber->state = State::kReady;
    exchanged[fiber - fibers] = fiber->value;
  }
  return true;
}

void run_warp(unsigned first) {
  do {
    for (unsigned lane : in_order(kWarp)) {
      threadIdx.x = first + lane;
      switch_to(scheduler, fibers[threadIdx.x].context);
      if (!failure.empty()) return;
    }
  } while (release(fibers + first, kWarp, State::kAtWarp));
}

void run_block() {
  shared = std::vector<Line>();
  do {
    for (unsigned warp : in_order(blockDim.x / kWarp)) {
      run_warp(warp * kWarp);
      if (!failure.empty()) return;
    }
  } while (release(fibers, blockDim.x, State::kAtBlock));
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, const void* kernel,
                     const std::function<void()>& thread) {
  const std::lock_guard<std::mutex> lock(one_launch_at_a_time);
  failure.clear();
  if (next_error != cudaSuccess) return std::exchange(next_error, cudaSuccess);
  last_stream = config.stream;
  if (observer) observer(kernel, nullptr);
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (gridDim.x == 0 || gridDim.x > INT32_MAX || blockDim.x == 0 || blockDim.x > kMaxThreads) {
    failure =
        "invalid configuration: " + std::to_string(gridDim.x) + " blocks of " + std::to_string(blockDim.x);
  } else if (gridDim.y * gridDim.z * blockDim.y * blockDim.z != 1 || blockDim.x % kWarp ||
             config.dynamicSmemBytes) {
    failure = "the emulator runs one-dimensional launches of whole warps, with static shared memory";
  }
  if (!failure.empty()) return cudaErrorLaunchFailure;
  thread_body = &thread;
  for (unsigned i = 0; i < blockDim.x; ++i) {
    if (!fibers[i].stack) create(fibers[i]);
  }
  for (unsigned block : in_order(gridDim.x)) {
    blockIdx.x = block;
    run_block();
    if (failure.empty()) continue;
    for (Fiber& fiber : fibers) fiber.stack.reset();  // some stopped halfway
    return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

void* shared_memory(size_t bytes) {
  if (bytes > kMaxSharedBytes) fail("a block has at most 48 KB of static shared memory");
  if (shared.empty()) {
    shared.resize((bytes + sizeof(Line) - 1) / sizeof(Line));
    memset(shared.data(), 0xff, bytes);  // NaN in every float type
  }
  return shared.data();
}

void block_barrier(int line) { wait(State::kAtBlock, line); }

const uint64_t* warp_exchange(unsigned mask, uint64_t value, int line) {
  if (mask != ~0u) fail("the emulator runs warp collectives of all 32 lanes");
  fibers[threadIdx.x].value = value;
  wait(State::kAtWarp, line);
  return exchanged + threadIdx.x / kWarp * kWarp;
}

void fail(const char* message) {
  failure = message;
  wait(State::kDone, 0);
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t) {
  return emulator::failure.empty() ? "an error that a test asked for" : emulator::failure.c_str();
}

cudaError_t cudaMemsetAsync(void* data, int byte, size_t count, cudaStream_t stream) {
  const std::lock_guard<std::mutex> lock(emulator::one_launch_at_a_time);
  emulator::last_stream = stream;
  if (emulator::observer) emulator::observer(nullptr, "memset");
  memset(data, byte, count);
  return cudaSuccess;
}

void roiops::cpu::note_path(const char* name) {
  if (emulator::observer) emulator::observer(nullptr, name);
}

// Controls, which the tests reach through ctypes.
extern "C" {
#pragma GCC visibility push(default)

void* emulated_stream = nullptr;  // see csrc/bindings/call.h

void emulator_set_order(int order, unsigned seed) {
  emulator::order = static_cast<emulator::Order>(order);
  emulator::shuffler.seed(seed);
}

void emulator_fail_next_launch(int error) { emulator::next_error = static_cast<cudaError_t>(error); }
void* emulator_last_stream() { return emulator::last_stream; }
void emulator_observe(decltype(emulator::observer) observer) { emulator::observer = observer; }

#pragma GCC visibility pop
}
