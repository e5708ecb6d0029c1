// What the scheduler tells the race detector. Accesses and fences are those of the running thread.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <string>

namespace emulator {

constexpr unsigned kMaxThreads = 1024, kWarp = 32, kMaxResidentBlocks = 8;
constexpr size_t kMaxSharedBytes = 48 << 10;

// "file:line" for the instruction before a return address, and for the calls through which it was inlined.
std::string source_of(const void* code);

namespace races {

// Atomics and volatile accesses are strong, in PTX's word: two of them never race with each other.
enum Kind { kRead, kWrite, kStrongRead, kStrongWrite, kKinds };

void start_launch();
// A slot is the place of one resident block. The calls after `enter` are about the block in that slot.
void enter(unsigned slot);
void start_block();
void set_shared_memory(const void* memory, size_t bytes);
void block_barrier();
void warp_barrier(unsigned warp);
void fence();

// These end the launch if the access is a fault. `code` is a return address in the kernel.
void access(Kind kind, const void* address, size_t bytes, const void* code);
void atomic_update(const void* address, size_t bytes, const void* code);

}  // namespace races
}  // namespace emulator
