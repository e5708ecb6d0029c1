// Large buffers, for which first touching the pages can cost more than the kernel.
#pragma once

#include <stdint.h>

#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace roiops::cpu {

// Asks for huge pages inside a buffer that is about to be written in full. It is only a hint.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (start + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory, aligned for the widest vector.
class Scratch {
 public:
  explicit Scratch(size_t bytes) : data_(operator new(bytes, kAlignment)) { prefer_huge_pages(data_, bytes); }
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data_, kAlignment); }

  void* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  void* data_;
};

}  // namespace roiops::cpu
