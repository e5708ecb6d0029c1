// A Call turns tensors into a kernel's pointers, and runs the kernel on the device that holds them.
//
// roiops/ checks and converts what users pass. The checks here state what each kernel relies on, so that a
// mistake there gives an error and not a wild pointer.
//
// The CUDA runtime is linked statically, so the module imports without a driver. It shares the thread's
// context with torch, whose device guard surrounds every launch.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bindings/tensor.h"
#include "common/devices.h"
#include "cpu/memory.h"

#ifdef ROIOPS_EMULATED
extern "C" void* emulated_stream;  // while it is set, CPU tensors go to the CUDA kernels
#else
constexpr void* emulated_stream = nullptr;
#endif

namespace roiops::bindings {

using Shape = std::initializer_list<int64_t>;

inline void require(bool holds, const char* name, const char* need) {
  if (!holds) throw py::value_error(std::string("the core needs ") + name + " " + need);
}

class Call {
 public:
  // Every other tensor must be on the device of `first`.
  explicit Call(const Tensor& first) : first_(first) {}

  bool on_cuda() const { return first_.device_type == kCuda || emulated_stream; }

  void* strided(const char* name, const Tensor& tensor, Element element, Shape shape) const {
    require(tensor.device_type == first_.device_type && tensor.device_index == first_.device_index, name,
            "on the device of the other tensors");
    require(tensor.element == element, name, "in another dtype");
    int dim = -int(shape.size());
    bool fits = tensor.rank + dim <= 0;
    for (int64_t size : shape) fits &= tensor.size(dim++) == size;
    require(fits, name, "in another shape");
    for (int64_t size : shape) require(size > 0, name, "not to be empty");
    require(tensor.base, name, "to have data");
    return tensor.data();
  }

  template <class T = void>
  T* dense(const char* name, const Tensor& tensor, Element element, Shape shape) const {
    void* data = strided(name, tensor, element, shape);
    int64_t step = 1;
    for (int dim = -1; dim >= -tensor.rank; step *= tensor.size(dim--)) {
      require(tensor.size(dim) == 1 || tensor.stride(dim) == step, name, "to be contiguous");
    }
    return static_cast<T*>(data);
  }

  template <class T = void>
  T* dense(const char* name, const std::optional<Tensor>& tensor, Element element, Shape shape) const {
    return tensor ? dense<T>(name, *tensor, element, shape) : nullptr;
  }

  // Asks for huge pages for a dense tensor that the kernel writes in full.
  void will_fill(const Tensor& tensor) const {
    size_t bytes = tensor.element.bits / 8;
    for (int dim = 0; dim < tensor.rank; ++dim) bytes *= tensor.shape[dim];
    if (tensor.device_type == kCpu) cpu::prefer_huge_pages(tensor.data(), bytes);
  }

  // Calls `kernel` with a cpu::Threads or a cuda::Queue, whose type picks that device's entry point.
  template <class Kernel>
  void run(Kernel kernel) const {
#ifdef ROIOPS_CUDA_VERSION
    if (on_cuda()) return enqueue(kernel);
#endif
    require(first_.device_type == kCpu, "tensors", "on a device that it was built for");
    const cpu::Threads threads{get_num_threads().cast<int>()};
    const py::gil_scoped_release unlocked;
    kernel(threads);
  }

 private:
  template <class Kernel>
  void enqueue(Kernel kernel) const {
    py::list scratch;  // once freed, torch reuses it only for later work on the same stream
    auto allocate = [&](size_t bytes) {
      const py::gil_scoped_acquire locked;
      const py::object block = first_.object.attr("new_empty")(bytes, "dtype"_a = torch.attr("uint8"));
      scratch.append(block);
      return block.cast<Tensor>().data();
    };
    const auto call = [](void* context, size_t bytes) -> void* {
      return (*static_cast<decltype(allocate)*>(context))(bytes);
    };
    cuda::Queue queue{emulated_stream, false, {call, &allocate}};
    queue.ordered = torch.attr("are_deterministic_algorithms_enabled")().cast<bool>();
    if (!emulated_stream && exchange->current_stream(kCuda, first_.device_index, &queue.stream) != 0) {
      throw py::error_already_set();
    }
    const py::gil_scoped_release unlocked;
    kernel(queue);
  }

  const Tensor& first_;
};

// Each family's file holds one of these, which adds its functions to the module.
struct Family {
  using Define = void (*)(py::module_&);
  explicit Family(Define define) { all().push_back(define); }

  static std::vector<Define>& all() {
    static std::vector<Define> families;
    return families;
  }
};

}  // namespace roiops::bindings
