// A thread takes 16 bytes of logits, which may run across the ends of rows.
#include "common/losses/focal_loss.h"
#include "cuda/idioms.cuh"

namespace roiops::cuda {
namespace {

constexpr int kThreads = 256;

template <class W>
using ScalarFocal = Focal<W, std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>, W>;

template <class T, bool kDerivative>
__device__ __forceinline__ void focal_loss(const FocalLoss& p, const ScalarFocal<Work<T>>& focal,
                                           const Divisor& classes, uint32_t count, bool aligned) {
  using W = Work<T>;
  constexpr uint32_t kRun = 16 / sizeof(T);
  using Run = Pack<T, kRun>;
  const uint32_t first = (blockIdx.x * kThreads + threadIdx.x) * kRun;
  if (first >= count) return;
  const T* const logits = static_cast<const T*>(p.logits) + first;
  T* const out = static_cast<T*>(p.out) + first;

  const auto result = [&](T logit, bool positive, W weight) {
    return narrow<T>(focal.template at<kDerivative>(widen(logit), positive ? 1 : -1) * weight);
  };
  const auto weight_of = [&](int64_t label) {
    if (!p.weights) return W(1);
    assert(p.has_weight(label) && "target must index the weights");
    return p.has_weight(label) ? p.weight<T>(label) : W(0);
  };
  uint32_t row = first, column = classes.divmod(row);
  if (!aligned || count - first < kRun) {
#pragma unroll 1
    for (uint32_t i = 0; i < lesser(kRun, count - first); ++i) {
      out[i] = result(logits[i], p.labels[row] == column, weight_of(p.labels[row]));
      if (++column == classes.value) column = 0, ++row;
    }
    return;
  }
  Run run = load(reinterpret_cast<const Run*>(logits));
  int64_t label = p.labels[row];
  W weight = weight_of(label);
#pragma unroll
  for (uint32_t i = 0; i < kRun; ++i, ++column) {
    if (i > 0 && column == classes.value) column = 0, label = p.labels[++row], weight = weight_of(label);
    run.at[i] = result(run.at[i], label == column, weight);
  }
  *reinterpret_cast<Run*>(out) = run;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    sigmoid_focal_loss_forward(const FocalLoss p, const ScalarFocal<Work<T>> focal, const Divisor classes,
                               uint32_t count, bool aligned) {
  focal_loss<T, false>(p, focal, classes, count, aligned);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    sigmoid_focal_loss_backward(const FocalLoss p, const ScalarFocal<Work<T>> focal, const Divisor classes,
                                uint32_t count, bool aligned) {
  focal_loss<T, true>(p, focal, classes, count, aligned);
}

}  // namespace

void sigmoid_focal_loss(const FocalLoss& p, Stream stream) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool aligned =
        (reinterpret_cast<uintptr_t>(p.logits) | reinterpret_cast<uintptr_t>(p.out)) % 16 == 0;
    const int64_t most = INT32_MAX / p.classes / 8 * 8;  // rows that 31 bits index, and that end aligned
    for (int64_t row = 0; row < p.rows; row += most) {
      FocalLoss part = p;
      part.logits = static_cast<const T*>(p.logits) + row * p.classes, part.labels += row;
      part.out = static_cast<T*>(p.out) + row * p.classes;
      const int64_t count = lesser(most, p.rows - row) * p.classes;
      launch(p.derivative ? sigmoid_focal_loss_backward<T> : sigmoid_focal_loss_forward<T>,
             ceil_div<int64_t>(count * sizeof(T), 16 * kThreads), kThreads, stream, part,
             ScalarFocal<Work<T>>::of(p.gamma, p.alpha), Divisor::of(p.classes), uint32_t(count), aligned);
    }
  });
}

}  // namespace roiops::cuda
