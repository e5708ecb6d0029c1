// The backward pass with atomics. pooling_backward_elements gives each pooled value a thread. A 16-bit
// gradient is summed in float32 scratch, which pooling_backward_round then rounds.
#pragma once

#include "cuda/pooling/pooling.cuh"

namespace roiops::cuda {

constexpr int kRoundThreads = 256, kRoundedByThread = 4;

template <class T>
__global__ void __launch_bounds__(kRoundThreads)
    pooling_backward_round(const Work<T>* sums, int64_t count, T* gradient) {
  const int64_t first = int64_t{blockIdx.x} * kRoundThreads * kRoundedByThread + threadIdx.x;
  Work<T> values[kRoundedByThread];
#pragma unroll
  for (int i = 0; i < kRoundedByThread; ++i)
    values[i] = load(sums + lesser(first + i * kRoundThreads, count - 1));
#pragma unroll
  for (int i = 0; i < kRoundedByThread; ++i) {
    if (first + i * kRoundThreads < count) gradient[first + i * kRoundThreads] = narrow<T>(values[i]);
  }
}

// add(sums) launches a kernel that adds to zeroed levels in the working precision.
template <class T, class Add>
void backward_with_atomics(const Pooling& p, const Queue& queue, Add add) {
  constexpr bool kRounds = !std::is_same_v<T, Work<T>>;
  Pooling sums = p;
  for (int i = 0; i < p.level_count; ++i) {
    Level& level = sums.levels[i];
    const int64_t count = elements_in(p, level);
    if (kRounds) level.data = queue.allocate(count * sizeof(Work<T>)), level.image_stride = count / p.images;
    check(cudaMemsetAsync(level.data, 0, count * sizeof(Work<T>), static_cast<cudaStream_t>(queue.stream)));
  }
  add(sums);
  if constexpr (kRounds) {
    for (int i = 0; i < p.level_count; ++i) {
      const int64_t count = elements_in(p, p.levels[i]);
      launch(pooling_backward_round<T>, ceil_div<int64_t>(count, kRoundThreads * kRoundedByThread),
             kRoundThreads, queue.stream, static_cast<const Work<T>*>(sums.levels[i].data), count,
             static_cast<T*>(p.levels[i].data));
    }
  }
}

// The op's `add_gradient` adds one element's gradient to the cells that it read.
template <class T, class Op>
__global__ void __launch_bounds__(kElementThreads, kElementBlocks<T>)
    pooling_backward_elements(const __grid_constant__ Pooling p, const Op op, const Elements elements) {
  using W = Work<T>;
  if (flat_thread() >= elements.count) return;
  const Element element = elements.at<Op>(flat_thread());
  const int64_t offset = Op::kPositionSensitive ? element.offset(p) : flat_thread();
  const W grad = widen(load(static_cast<const T*>(p.pooled) + offset));
  const auto roi = checked_roi<Op>(p, element.roi);
  if (!roi.usable()) return;
  op.add_gradient(p, roi, element,
                  in_register(plane_of<W>(p.levels[roi.level], roi.image, element.source<Op>(p))), grad);
}

template <class T, class Op>
void backward_by_elements(const Pooling& p, Op op, const Queue& queue) {
  Pooling maps = p;
  if (Op::kPositionSensitive) maps.channels *= p.bins_y * p.bins_x;
  backward_with_atomics<T>(maps, queue, [&](Pooling sums) {
    sums.channels = p.channels;
    const Elements elements = Elements::of(p);
    launch(pooling_backward_elements<T, Op>, elements.blocks(), kElementThreads, queue.stream, sums, op,
           elements);
  });
}

}  // namespace roiops::cuda
