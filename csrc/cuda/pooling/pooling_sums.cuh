// The backward pass with atomics, and the scratch sums for a pass that cannot add into the gradient itself.
// pooling_backward_elements gives each pooled value a thread. pooling_backward_finish adds up the scratch
// sums and rounds them to the gradient's dtype.
#pragma once

#include "cuda/pooling/pooling.cuh"

namespace roiops::cuda {

constexpr int kFinishThreads = 256, kFinishedByThread = 4;

template <class T>
__global__ void __launch_bounds__(kFinishThreads)
    pooling_backward_finish(const Work<T>* sums, int parts, int64_t count, T* gradient) {
  const int64_t first = int64_t{blockIdx.x} * kFinishThreads * kFinishedByThread + threadIdx.x;
  Work<T> totals[kFinishedByThread] = {};
  for (int part = 0; part < parts; ++part, sums += count) {
    Work<T> values[kFinishedByThread];
#pragma unroll
    for (int i = 0; i < kFinishedByThread; ++i)
      values[i] = load(sums + lesser(first + i * kFinishThreads, count - 1));
#pragma unroll
    for (int i = 0; i < kFinishedByThread; ++i) totals[i] += values[i];
  }
#pragma unroll
  for (int i = 0; i < kFinishedByThread; ++i) {
    if (first + i * kFinishThreads < count) gradient[first + i * kFinishThreads] = narrow<T>(totals[i]);
  }
}

// Calls body(sums), whose levels are scratch in the working precision with `parts` times the images, and then
// adds up the parts into the gradient.
template <class T, class Body>
void through_sums(const Pooling& p, int parts, const Allocate& allocate, Stream stream, Body body) {
  Pooling sums = p;
  for (int i = 0; i < p.level_count; ++i) {
    sums.levels[i].data = allocate(elements_in(p, p.levels[i]) * parts * sizeof(Work<T>));
    sums.levels[i].image_stride = elements_in(p, p.levels[i]) / p.images;
  }
  body(sums);
  for (int i = 0; i < p.level_count; ++i) {
    const int64_t count = elements_in(p, p.levels[i]);
    launch(pooling_backward_finish<T>, ceil_div<int64_t>(count, kFinishThreads * kFinishedByThread),
           kFinishThreads, stream, static_cast<const Work<T>*>(sums.levels[i].data), parts, count,
           static_cast<T*>(p.levels[i].data));
  }
}

// add(sums) launches a kernel that adds to zeroed levels in the working precision.
template <class T, class Add>
void backward_with_atomics(const Pooling& p, const Allocate& allocate, Stream stream, Add add) {
  const auto zero_and_add = [&](const Pooling& sums) {
    for (int i = 0; i < p.level_count; ++i) {
      check(cudaMemsetAsync(sums.levels[i].data, 0, elements_in(p, p.levels[i]) * sizeof(Work<T>),
                            static_cast<cudaStream_t>(stream)));
    }
    add(sums);
  };
  std::is_same_v<T, Work<T>> ? zero_and_add(p) : through_sums<T>(p, 1, allocate, stream, zero_and_add);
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
  backward_with_atomics<T>(maps, queue.allocate, queue.stream, [&](Pooling sums) {
    sums.channels = p.channels;
    const Elements elements = Elements::of(p);
    launch(pooling_backward_elements<T, Op>, elements.blocks(), kElementThreads, queue.stream, sums, op,
           elements);
  });
}

}  // namespace roiops::cuda
