// Finds races by happens-before, so a race is reported whichever of its accesses ran first, and whether or
// not it changed a result.
//
// Time advances at each barrier and fence. An earlier access is ordered before the running thread's if
// - the same thread made it;
// - its warp made it before their last __syncwarp (votes and shuffles promise no order in memory);
// - its block made it before their last __syncthreads;
// - or a vector clock that the thread has acquired covers it. A fence takes a clock of all that is ordered
//   before it, the thread's later strong writes leave that clock at their address, a strong read picks it up,
//   and the reader's next fence acquires it. Barriers spread it through the warp or the block.
//
// Each address remembers two accesses of each kind: the last, and the one furthest from it in the grid that
// is not ordered before it. Whatever races with a forgotten access also races with one of those, unless
// fences order both. That case is left to other schedules.
#include "races.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <map>
#include <memory>
#include <memory_resource>
#include <unordered_map>
#include <utility>

namespace emulator::races {
namespace {

struct Access {
  uint32_t time;  // 0 for none
  uint32_t block, thread;
  int32_t code;  // from `source_of`, which is in the same module
};

// For a block, a warp or a thread, the time before which its accesses are covered.
using Times = std::map<uint64_t, uint32_t>;
using Clock = std::shared_ptr<const Times>;

uint64_t thread_key(uint64_t block, unsigned thread) { return block << 32 | thread; }
uint64_t warp_key(uint64_t block, unsigned thread) { return thread_key(block, kMaxThreads + thread / kWarp); }
uint64_t block_key(uint64_t block) { return thread_key(block, 2 * kMaxThreads); }

bool covers(const Clock& clock, const Access& access) {
  if (!clock) return false;
  for (uint64_t key : {block_key(access.block), warp_key(access.block, access.thread),
                       thread_key(access.block, access.thread)}) {
    const auto found = clock->find(key);
    if (found != clock->end() && access.time < found->second) return true;
  }
  return false;
}

void join(Clock& clock, const Clock& other) {
  if (!other || clock == other) return;
  if (!clock) return void(clock = other);
  Times times = *clock;
  for (const auto& [key, time] : *other) times[key] = std::max(times[key], time);
  clock = std::make_shared<const Times>(std::move(times));
}

// The history of 1 KB of memory. Its cells are as wide as the accesses so far allow.
constexpr unsigned kPageBits = 10, kPageBytes = 1 << kPageBits;

struct Cell {
  Access last, furthest;
};

struct Page {
  unsigned cell_bits = 4;
  Cell* cells[kKinds] = {};  // null until an access of that kind
};

struct ThreadClocks {
  Clock last_read, seen, acquired, released;
};

struct Block {
  uint32_t start_time, barrier_time, fence_time, warp_times[kMaxThreads / kWarp];
  Clock acquired;
  std::map<unsigned, ThreadClocks> threads;  // only those that have a clock
  uintptr_t shared;
  size_t shared_bytes;
  Page shared_pages[kMaxSharedBytes / kPageBytes];
};

alignas(64) char first_histories[64 << 20];  // kept between launches, since fresh memory is slow to touch
std::pmr::monotonic_buffer_resource histories(first_histories, sizeof first_histories);
std::unordered_map<uintptr_t, Page> global_pages;
std::pair<uintptr_t, Page*> recent_pages[1024];
std::unordered_map<const void*, Clock> released_at;
Block blocks[kMaxResidentBlocks], *block;
uint32_t now;

Page& global_page(uintptr_t number) {
  auto& recent = recent_pages[number % std::size(recent_pages)];
  if (recent.first != number || !recent.second) recent = {number, &global_pages[number]};
  return *recent.second;
}

Cell* new_cells(unsigned cell_bits) {
  return static_cast<Cell*>(histories.allocate(sizeof(Cell) * kPageBytes >> cell_bits, sizeof(Cell)));
}

void split_cells(Page& page, unsigned cell_bits) {
  for (Cell*& cells : page.cells) {
    if (!cells) continue;
    Cell* parts = new_cells(cell_bits);
    for (unsigned i = 0; i < kPageBytes >> cell_bits; ++i)
      parts[i] = cells[i >> (page.cell_bits - cell_bits)];
    cells = parts;
  }
  page.cell_bits = cell_bits;
}

__attribute__((noinline)) bool is_acquired(const Access& earlier) {
  const auto own = block->threads.find(threadIdx.x);
  return covers(block->acquired, earlier) ||
         (own != block->threads.end() && covers(own->second.acquired, earlier));
}

// Accesses before `since` do not count: they were to the shared memory of the slot's earlier blocks.
inline bool is_ordered(const Access& earlier, uint32_t since) {
  if (earlier.time < since) return true;
  if (earlier.block == blockIdx.x) {
    if (earlier.time < block->barrier_time || earlier.thread == threadIdx.x) return true;
    const unsigned warp = threadIdx.x / kWarp;
    if (earlier.thread / kWarp == warp && earlier.time < block->warp_times[warp]) return true;
    if (earlier.time >= block->fence_time) return false;  // so no clock covers it
  }
  return !block->threads.empty() && is_acquired(earlier);
}

inline int distance_to(const Access& other) {
  return other.block != blockIdx.x ? 2 : other.thread / kWarp != threadIdx.x / kWarp;
}

constexpr bool writes(int kind) { return kind == kWrite || kind == kStrongWrite; }
constexpr bool conflict(int a, int b) { return (writes(a) || writes(b)) && std::min(a, b) < kStrongRead; }

const char* code_origin() { return reinterpret_cast<const char*>(&source_of); }

std::string describe(int kind, const Access& access) {
  const char* names[] = {"read", "write", "atomic or volatile read", "atomic or volatile write"};
  return std::string("\n  ") + names[kind] + " by thread " + std::to_string(access.thread) + " of block " +
         std::to_string(access.block) + " at " + source_of(code_origin() + access.code);
}

__attribute__((noinline, cold)) void report(const char* fault, int kind, Access access, int earlier_kind = 0,
                                            const Access* earlier = nullptr) {
  static std::string message;  // `fail` does not return, so a local one would leak
  message = fault + (earlier ? describe(earlier_kind, *earlier) : "") + describe(kind, access);
  fail(message.c_str());
}

template <Kind kKind>
inline void access_page(Page& page, unsigned offset, unsigned bytes, const Access access, bool shared) {
  if ((offset | bytes) & ((1u << page.cell_bits) - 1)) split_cells(page, __builtin_ctz(offset | bytes));
  if (!page.cells[kKind]) {
    page.cells[kKind] = new_cells(page.cell_bits);
    std::fill_n(page.cells[kKind], kPageBytes >> page.cell_bits, Cell{});
  }
  const uint32_t since = shared ? block->start_time : 1;
  for (unsigned i = offset >> page.cell_bits, end = (offset + bytes) >> page.cell_bits; i < end; ++i) {
    bool written = false;
#pragma GCC unroll 4
    for (int other = 0; other < kKinds; ++other) {
      if (!page.cells[other]) continue;
      const Cell& cell = page.cells[other][i];
      if (writes(other)) written |= cell.last.time >= since;
      if (!conflict(kKind, other)) continue;
      const Access* racing = !is_ordered(cell.last, since)       ? &cell.last
                             : !is_ordered(cell.furthest, since) ? &cell.furthest
                                                                 : nullptr;
      if (racing)
        report(shared ? "race in shared memory" : "race in global memory", kKind, access, other, racing);
    }
    // A struct is copied with its padding, which starts neither the struct nor an 8-byte word.
    const unsigned start = i << page.cell_bits;
    if (shared && !writes(kKind) && !written && (start == offset || start % 8 == 0)) {
      report("read of unwritten shared memory", kKind, access);
    }
    Cell& cell = page.cells[kKind][i];
    if (!is_ordered(cell.last, since) &&
        (is_ordered(cell.furthest, since) || distance_to(cell.last) >= distance_to(cell.furthest))) {
      cell.furthest = cell.last;
    }
    cell.last = access;
  }
}

template <Kind kKind>
void record(const void* address, size_t bytes, const void* code) {
  const Access access{now, blockIdx.x, threadIdx.x,
                      static_cast<int32_t>(static_cast<const char*>(code) - code_origin())};
  uintptr_t at = reinterpret_cast<uintptr_t>(address);
  const bool shared = at - block->shared < block->shared_bytes;
  if (shared) {
    at -= block->shared;
    if (at + bytes > block->shared_bytes) report("access past the end of shared memory", kKind, access);
  }
  while (bytes) {
    const unsigned offset = at % kPageBytes, part = std::min<size_t>(bytes, kPageBytes - offset);
    Page& page = shared ? block->shared_pages[at >> kPageBits] : global_page(at >> kPageBits);
    access_page<kKind>(page, offset, part, access, shared);
    at += part, bytes -= part;
  }
}

void pick_up_clock(const void* address) {
  if (released_at.empty()) return;
  const auto found = released_at.find(address);
  if (found == released_at.end()) return;
  ThreadClocks& own = block->threads[threadIdx.x];
  if (own.last_read != found->second) join(own.seen, own.last_read = found->second);
}

void leave_clock(const void* address) {
  const auto own = block->threads.find(threadIdx.x);
  if (own != block->threads.end() && own->second.released) join(released_at[address], own->second.released);
}

}  // namespace

void start_launch() {
  global_pages.clear();
  std::fill(std::begin(recent_pages), std::end(recent_pages), std::pair<uintptr_t, Page*>{});
  released_at.clear();
  for (Block& resident : blocks) resident = {};
  histories.release();
  now = 0;
}

void enter(unsigned slot) { block = &blocks[slot]; }

void start_block() {
  block->start_time = ++now;
  block->acquired = nullptr;
  block->threads.clear();
  block->shared_bytes = 0;
}

void set_shared_memory(const void* memory, size_t bytes) {
  block->shared = reinterpret_cast<uintptr_t>(memory), block->shared_bytes = bytes;
}

void block_barrier() {
  block->barrier_time = ++now;
  for (auto& [thread, clocks] : block->threads)
    join(block->acquired, std::exchange(clocks.acquired, nullptr));
}

void warp_barrier(unsigned warp) {
  block->warp_times[warp] = ++now;
  Clock acquired;
  for (auto& [thread, clocks] : block->threads) {
    if (thread / kWarp == warp) join(acquired, clocks.acquired);
  }
  for (unsigned lane = 0; acquired && lane < kWarp; ++lane)
    block->threads[warp * kWarp + lane].acquired = acquired;
}

void fence() {
  block->fence_time = ++now;
  ThreadClocks& own = block->threads[threadIdx.x];
  join(own.acquired, std::exchange(own.seen, nullptr));
  own.released = std::make_shared<const Times>(
      Times{{block_key(blockIdx.x), block->barrier_time},
            {warp_key(blockIdx.x, threadIdx.x), block->warp_times[threadIdx.x / kWarp]},
            {thread_key(blockIdx.x, threadIdx.x), block->fence_time}});
  join(own.released, own.acquired);
  join(own.released, block->acquired);
}

void access(Kind kind, const void* address, size_t bytes, const void* code) {
  if (kind == kRead) return record<kRead>(address, bytes, code);
  if (kind == kStrongRead) return record<kStrongRead>(address, bytes, code), pick_up_clock(address);
  if (!released_at.empty()) released_at.erase(address);  // only an atomic update passes earlier clocks on
  if (kind == kWrite) return record<kWrite>(address, bytes, code);
  record<kStrongWrite>(address, bytes, code);
  leave_clock(address);
}

void atomic_update(const void* address, size_t bytes, const void* code) {
  // As a read it conflicts with less than as a write, but shared memory must have been written for it.
  if (reinterpret_cast<uintptr_t>(address) - block->shared < block->shared_bytes) {
    record<kStrongRead>(address, bytes, code);
  }
  record<kStrongWrite>(address, bytes, code);
  pick_up_clock(address);
  leave_clock(address);
}

}  // namespace emulator::races
