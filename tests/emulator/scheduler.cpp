// Runs a grid on the CPU. Each CUDA thread is a fiber that runs until it meets a barrier or a warp
// collective, and each warp runs as far ahead of the others as the barriers let it.
//
// In random order several blocks are resident. A thread then also pauses before each volatile access and
// integer atomic, and the blocks take turns at random, there and at barriers. Only the instrumented build
// tells the scheduler of volatile reads. Any other could not leave a thread that polls, so its blocks run one
// after another.
#include <cuda_runtime.h>
#include <string.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "cpu/note_path.h"
#include "fiber.h"
#include "mutation.h"
#include "races.h"

namespace emulator {

// The kernels know these as constants, which they are to any one thread.
uint3 thread_index asm("emulator_thread_index"), block_index asm("emulator_block_index");
uint3 block_size asm("emulator_block_size"), grid_size asm("emulator_grid_size");

namespace {

enum class Order { kForward, kReverse, kRandom };
enum class State { kNew, kReady, kAtCollective, kAtWarpBarrier, kAtBlockBarrier, kDone };

#ifdef ROIOPS_INSTRUMENTED
constexpr bool kInstrumented = true;
#else
constexpr bool kInstrumented = false;
#endif
// Not a power of two, or the tops of all stacks would compete for the same lines of the cache.
constexpr size_t kStackBytes = (64 << 10) + 320;
// A thread is deadlocked once it has polled this often while no signal changed and no block ended.
constexpr unsigned kMaxPolls = 20000;

struct Thread {
  State state = State::kNew;
  int line;
  uint64_t value;
  Fiber fiber;
  std::array<const void*, 4> polled;  // the last addresses
  uint64_t polls, polls_since;        // a value of `changes`
};

struct alignas(16) Line {
  char bytes[16];
};

// The place of one resident block.
struct Slot {
  bool busy;
  unsigned block;
  std::vector<Line> shared;  // allocated for each block at its exact size, so that ASan sees overruns
  uint64_t exchanged[kMaxThreads];
  Thread threads[kMaxThreads];
};

std::mutex one_launch_at_a_time;
Order order = Order::kForward;
std::minstd_rand shuffler;
int multiprocessors = 1, l2_bytes = 0;
bool detects_races = false;
cudaError_t next_error = cudaSuccess, last_error = cudaSuccess;
cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
cudaStream_t last_stream = nullptr;
void (*observer)(const void* kernel, const char* name) = nullptr;  // is given one of the two
std::string failure;

constexpr unsigned kSlots = kInstrumented ? kMaxResidentBlocks : 1;
using Stack = char[kStackBytes];
Stack* const stacks = new Stack[kSlots * kMaxThreads];
Slot *const slots = new Slot[kSlots], *slot;
Fiber scheduler;
const Launch* launch;
bool watching, interleaving;
uint64_t changes = 0;

bool lies_in(const void* address, const void* first, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(first) < bytes;
}

bool is_on_a_fiber(const void* address) {
  return lies_in(address, stacks, sizeof(Stack) * kSlots * kMaxThreads);
}

Thread& running() { return slot->threads[thread_index.x]; }

void wait(State state, int line = 0) {
  Thread& thread = running();
  thread.state = state;
  thread.line = line;
  thread.fiber.switch_to(scheduler);
}

// A fiber serves the same thread of block after block.
void serve() {
  running().fiber.arrive();
  for (;;) {
    launch->thread(launch->arguments);
    wait(State::kDone);
  }
}

template <class Number>
void put_in_order(Number* sequence, unsigned count) {
  std::iota(sequence, sequence + count, 0);
  if (order == Order::kReverse) std::reverse(sequence, sequence + count);
  if (order == Order::kRandom) std::shuffle(sequence, sequence + count, shuffler);
}

// If any of these threads waits in `state`, all must, on the same line. Returns whether it released them.
bool release(Thread* first, unsigned count, State state) {
  const Thread* waiting =
      std::find_if(first, first + count, [&](const Thread& t) { return t.state == state; });
  if (waiting == first + count) return false;
  const int line = waiting->line;
  if (!std::all_of(first, first + count,
                   [&](const Thread& t) { return t.state == state && t.line == line; })) {
    failure = "divergent barrier: not every thread reached line " + std::to_string(line);
    return false;
  }
  for (Thread* thread = first; thread != first + count; ++thread) {
    thread->state = State::kReady;
    slot->exchanged[thread - slot->threads] = thread->value;
  }
  return true;
}

// Returns whether a lane has only paused.
bool run_warp(unsigned warp) {
  Thread* threads = slot->threads + warp * kWarp;
  uint8_t lanes[kWarp];
  put_in_order(lanes, kWarp);
  for (;;) {
    bool paused = false;
    const unsigned flip = order == Order::kRandom ? shuffler() % kWarp : 0;  // cheaper than another shuffle
    for (unsigned lane : lanes) {
      Thread& thread = threads[lane ^ flip];
      if (thread.state != State::kReady) continue;
      thread_index.x = &thread - slot->threads;
      scheduler.switch_to(thread.fiber);
      if (!failure.empty()) return false;
      paused |= thread.state == State::kReady;
    }
    if (paused) return true;
    if (release(threads, kWarp, State::kAtCollective)) continue;
    if (!release(threads, kWarp, State::kAtWarpBarrier)) return false;
    if (watching) races::warp_barrier(warp);
  }
}

// Runs the block in `slot` until it ends or gives the others a turn.
void run_block() {
  block_index.x = slot->block;
  do {
    uint8_t warps[kMaxThreads / kWarp];
    put_in_order(warps, block_size.x / kWarp);
    bool paused = false;
    for (unsigned i = 0; i < block_size.x / kWarp && failure.empty(); ++i) paused |= run_warp(warps[i]);
    if (paused || !failure.empty()) return;
    slot->busy = release(slot->threads, block_size.x, State::kAtBlockBarrier);
    if (watching) races::block_barrier();
  } while (slot->busy && (!interleaving || shuffler() % 8));
  changes += !slot->busy;
}

void start_block(unsigned block) {
  slot->busy = true, slot->block = block;
  slot->shared = std::vector<Line>();
  for (unsigned i = 0; i < block_size.x; ++i) {
    Thread& thread = slot->threads[i];
    // After a failure some have stopped halfway.
    if (thread.state != State::kDone)
      thread.fiber.reset(serve, stacks[(slot - slots) * kMaxThreads + i], kStackBytes);
    thread.state = State::kReady;
  }
  if (watching) races::start_block();
}

void run_blocks() {
  std::vector<unsigned> blocks(grid_size.x);
  put_in_order(blocks.data(), grid_size.x);
  const unsigned resident = interleaving ? 2 + shuffler() % (kMaxResidentBlocks - 1) : 1;
  for (unsigned i = 0; i < resident; ++i) slots[i].busy = false;
  for (unsigned started = 0, ended = 0, turn = 0; ended < grid_size.x && failure.empty();) {
    slot = slots + turn;
    races::enter(turn);
    if (!slot->busy && started < grid_size.x) start_block(blocks[started++]);
    if (slot->busy) {
      run_block();
      ended += !slot->busy;
    }
    // A block that has ended hands its slot to the next, whose stacks are then in the cache.
    if (slot->busy || started == grid_size.x) turn = shuffler() % resident;
  }
}

void count_poll(const void* address, const void* code) {
  Thread& thread = running();
  auto& polled = thread.polled;
  const bool again = std::find(polled.begin(), polled.end(), address) != polled.end();
  if (!again) std::rotate(polled.begin(), polled.begin() + 1, polled.end()), polled.back() = address;
  if (!again || thread.polls_since != changes) thread.polls = 0, thread.polls_since = changes;
  if (++thread.polls < kMaxPolls) return;
  failure = "deadlock: thread " + std::to_string(thread_index.x) + " of block " +
            std::to_string(block_index.x) + " waits for ever at " + source_of(code);
  wait(State::kReady);
}

template <races::Kind kKind>
inline void on_access(const void* address, size_t bytes, const void* code) {
  constexpr bool kVolatile = kKind >= races::kStrongRead;
  if (!kVolatile && !watching) return;
  const char own_stack = 0;  // the launchers call this too, from any thread of the host
  if (is_on_a_fiber(address) || !is_on_a_fiber(&own_stack)) return;
  if (lies_in(address, launch->arguments, launch->argument_bytes)) return;
  if (kKind == races::kStrongRead) count_poll(address, code);
  if (kVolatile && interleaving) wait(State::kReady);
  if (kKind == races::kStrongWrite) ++changes;
  if (watching) races::access(kKind, address, bytes, code);
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, const Launch& what) {
  const std::lock_guard<std::mutex> lock(one_launch_at_a_time);
  failure.clear();
  if (next_error != cudaSuccess) return std::exchange(next_error, cudaSuccess);
  last_stream = config.stream;
  if (observer) observer(what.kernel, nullptr);
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > kMaxThreads) {
    failure = "invalid configuration: " + std::to_string(grid.x) + " blocks of " + std::to_string(block.x);
  } else if (grid.y * grid.z * block.y * block.z != 1 || block.x % kWarp || config.dynamicSmemBytes) {
    failure = "the emulator runs one-dimensional launches of whole warps, with static shared memory";
  } else {
    grid_size = {grid.x, 1, 1}, block_size = {block.x, 1, 1};
    launch = &what;
    watching = kInstrumented && detects_races;
    interleaving = kInstrumented && order == Order::kRandom;
    if (watching) races::start_launch();
    run_blocks();
  }
  return failure.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

void* shared_memory(size_t bytes) {
  if (bytes > kMaxSharedBytes) fail("a block has at most 48 KB of static shared memory");
  if (slot->shared.empty()) {
    slot->shared.resize((bytes + sizeof(Line) - 1) / sizeof(Line));
    memset(slot->shared.data(), 0xff, bytes);  // NaN in every float type
    races::set_shared_memory(slot->shared.data(), bytes);
  }
  return slot->shared.data();
}

void block_barrier(Site site) {
  if (!is_mutated(site)) wait(State::kAtBlockBarrier, site.line);
}

void warp_barrier(Site site, unsigned mask) {
  if (mask != ~0u) fail("the emulator runs warp barriers of all 32 lanes");
  if (!is_mutated(site)) wait(State::kAtWarpBarrier, site.line);
}

const uint64_t* warp_exchange(unsigned mask, uint64_t value, int line) {
  if (mask != ~0u) fail("the emulator runs warp collectives of all 32 lanes");
  running().value = value;
  wait(State::kAtCollective, line);
  return slot->exchanged + thread_index.x / kWarp * kWarp;
}

void fence(Site site) {
  if (!is_mutated(site) && watching) races::fence();
}

void pause() {
  if (interleaving) wait(State::kReady);
}

void note_atomic(Site site, const void* address, size_t bytes, Effect effect, const void* code) {
  if (effect == Effect::kSignal) ++changes;
  if (effect == Effect::kPoll) count_poll(address, code);
  const bool plain = is_mutated(site);
  if (!watching) return;
  if (!plain) return races::atomic_update(address, bytes, code);
  races::access(races::kRead, address, bytes, code);
  races::access(races::kWrite, address, bytes, code);
}

void fail(const char* message) {
  failure = message;
  wait(State::kReady);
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

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, emulator::capture_mode);
  return cudaSuccess;
}

// Loading a kernel fails as its launch would. It acts as if a graph were being captured.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) {
  if (emulator::capture_mode != cudaStreamCaptureModeRelaxed) return cudaErrorStreamCaptureUnsupported;
  return emulator::last_error = std::exchange(emulator::next_error, cudaSuccess);
}

cudaError_t cudaGetLastError() { return std::exchange(emulator::last_error, cudaSuccess); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? emulator::multiprocessors : emulator::l2_bytes;
  return cudaSuccess;
}

void roiops::cpu::note_path(const char* name) {
  if (emulator::observer) emulator::observer(nullptr, name);
}

// The compiler calls these before each access of the .cu files, which it builds for ThreadSanitizer. That
// library is not linked.
#define ROIOPS_HOOK(name, kind, bytes, ...)                                                  \
  extern "C" void __tsan_##name(const void* address, ##__VA_ARGS__) {                        \
    emulator::on_access<emulator::races::kind>(address, bytes, __builtin_return_address(0)); \
  }
#define ROIOPS_HOOKS(prefix, bytes)                             \
  ROIOPS_HOOK(prefix##read##bytes, kRead, bytes)                \
  ROIOPS_HOOK(prefix##write##bytes, kWrite, bytes)              \
  ROIOPS_HOOK(prefix##volatile_read##bytes, kStrongRead, bytes) \
  ROIOPS_HOOK(prefix##volatile_write##bytes, kStrongWrite, bytes)
#define ROIOPS_HOOKS_OF_SIZE(bytes) ROIOPS_HOOKS(, bytes) ROIOPS_HOOKS(unaligned_, bytes)

ROIOPS_HOOKS_OF_SIZE(1)
ROIOPS_HOOKS_OF_SIZE(2)
ROIOPS_HOOKS_OF_SIZE(4)
ROIOPS_HOOKS_OF_SIZE(8)
ROIOPS_HOOKS_OF_SIZE(16)
ROIOPS_HOOK(read_range, kRead, bytes, size_t bytes)
ROIOPS_HOOK(write_range, kWrite, bytes, size_t bytes)
// The launchers' host code needs these.
extern "C" void __tsan_init() {}
extern "C" char __tsan_atomic8_load(const char* from, int) { return __atomic_load_n(from, __ATOMIC_SEQ_CST); }
extern "C" int __tsan_atomic32_load(const int* from, int) { return __atomic_load_n(from, __ATOMIC_SEQ_CST); }
extern "C" void __tsan_vptr_update(void*, void*) {}
extern "C" void __tsan_vptr_read(void*) {}

// Controls, which the tests reach through ctypes.
extern "C" {
#pragma GCC visibility push(default)

void* emulated_stream = nullptr;  // see csrc/bindings/call.h

void emulator_set_order(int order, unsigned seed) {
  emulator::order = static_cast<emulator::Order>(order);
  emulator::shuffler.seed(seed);
}

void emulator_set_device(int multiprocessors, int l2_bytes) {
  emulator::multiprocessors = multiprocessors, emulator::l2_bytes = l2_bytes;
}

bool emulator_can_detect_races() { return emulator::kInstrumented; }
void emulator_detect_races(bool on) { emulator::detects_races = on; }
bool emulator_is_undisturbed() {
  return emulator::last_error == cudaSuccess && emulator::capture_mode == cudaStreamCaptureModeGlobal;
}
void emulator_fail_next_launch(int error) { emulator::next_error = static_cast<cudaError_t>(error); }
void* emulator_last_stream() { return emulator::last_stream; }
void emulator_observe(decltype(emulator::observer) observer) { emulator::observer = observer; }

#pragma GCC visibility pop
}
