// Threads that take turns on one thread of the host. A fiber starts through makecontext and switches through
// _setjmp and _longjmp, so no processor needs code of its own. swapcontext would make a system call at every
// switch.
#pragma once

#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <memory>

#ifdef ROIOPS_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace emulator {

class Fiber {
 public:
  // The next switch to this fiber calls `body`, which must begin with `arrive` and never return.
  void reset(void (*body)(), char* stack, size_t bytes) {
    stack_ = stack, stack_bytes_ = bytes;
    entry_ = std::make_unique<ucontext_t>();
    getcontext(entry_.get());
    entry_->uc_stack.ss_sp = stack, entry_->uc_stack.ss_size = bytes;
#ifdef ROIOPS_ASAN
    __asan_unpoison_memory_region(stack, bytes);  // the macro is empty in this uninstrumented file
#endif
    makecontext(entry_.get(), body, 0);
  }

  // Suspends this fiber, which is the running one, until another switches back to it.
  __attribute__((noinline)) void switch_to(Fiber& next) {
    if (_setjmp(registers_)) return arrive();
#ifdef ROIOPS_ASAN
    left_ = this;
    __sanitizer_start_switch_fiber(nullptr, next.stack_, next.stack_bytes_);
#endif
    if (next.entry_) setcontext(next.entry_.get());
    jump_(next.registers_, 1);
  }

  void arrive() {
#ifdef ROIOPS_ASAN
    __sanitizer_finish_switch_fiber(nullptr, &left_->stack_, &left_->stack_bytes_);
#endif
    entry_.reset();
  }

 private:
#ifdef ROIOPS_ASAN
  // ASan's own _longjmp wipes what it knows of the whole stack.
  static inline const auto jump_ =
      reinterpret_cast<void (*)(jmp_buf, int)>(dlsym(dlopen("libc.so.6", RTLD_LAZY), "_longjmp"));
  static inline Fiber* left_;
#else
  static constexpr auto jump_ = _longjmp;
#endif

  std::unique_ptr<ucontext_t> entry_;  // set until the fiber has started
  jmp_buf registers_;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
};

}  // namespace emulator
