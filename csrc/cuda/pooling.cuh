// Gives a pooling op its kernels, named after it so that profiles read well, and the functions `forward` and
// `backward` that choose among them.
#pragma once

#include "cuda/pooling_backward.cuh"
#include "cuda/pooling_forward.cuh"

#define ROIOPS_POOLING_KERNELS(name)                                                                        \
  template <class T, class Op>                                                                              \
  __global__ void __launch_bounds__(kForwardThreads, kForwardBlocksPerSm<T>)                                \
      name##_forward_channel_last(const __grid_constant__ Pooling p, const Op op) {                         \
    pool_channel_last<T>(p, op);                                                                            \
  }                                                                                                         \
  template <class T, class Op>                                                                              \
  __global__ void __launch_bounds__(kForwardThreads, kPlanarBlocksPerSm<T>)                                 \
      name##_forward_planar(const __grid_constant__ Pooling p, const Op op) {                               \
    pool_planar<T>(p, op);                                                                                  \
  }                                                                                                         \
  template <class T, class Op>                                                                              \
  __global__ void __launch_bounds__(kBackwardThreads<T>, kBackwardBlocksPerSm)                              \
      name##_backward_atomic(const __grid_constant__ Pooling p, const Op op) {                              \
    sum_with_atomics<T>(p, op);                                                                             \
  }                                                                                                         \
  template <class W>                                                                                        \
  __global__ void name##_backward_extents(const __grid_constant__ Pooling p, const Extents extents) {       \
    find_extents<W>(p, extents);                                                                            \
  }                                                                                                         \
  template <class T, class Op>                                                                              \
  __global__ void __launch_bounds__(kBackwardThreads<T>, kBackwardBlocksPerSm)                              \
      name##_backward_owned(const __grid_constant__ Pooling p, const Op op, const Extents extents) {        \
    sum_in_owned_tiles<T>(p, op, extents);                                                                  \
  }                                                                                                         \
  template <class T, class Op>                                                                              \
  void forward(const Pooling& p, Op op, Stream stream) {                                                    \
    launch_forward<T, Op>(name##_forward_channel_last<T, Op>, name##_forward_planar<T, Op>, p, op, stream); \
  }                                                                                                         \
  template <class T, class Op>                                                                              \
  void backward(const Pooling& p, Op op, Sum sum, Stream stream) {                                          \
    launch_backward<T, Op>(name##_backward_atomic<T, Op>, name##_backward_extents<Work<T>>,                 \
                           name##_backward_owned<T, Op>, p, op, sum, stream);                               \
  }
