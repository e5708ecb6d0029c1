// One bin of RoIAlign, for the kernels that take one element at a time.
#pragma once

#include "common/pooling/roi_align.h"
#include "cuda/pooling/pooling.cuh"

namespace roiops::cuda {

// The cells that two neighbouring samples touch along one axis. Where they share a cell, one entry takes both
// weights and the other is left with 0, so the usual 2x2 samples touch about 9 cells in place of 16.
template <class W>
struct SamplePair {
  static constexpr int kCells = 4;
  int cells[kCells];
  W weights[kCells];
};

template <class W>
__device__ __forceinline__ SamplePair<W> sample_pair(const AlignAxis<W>& axis, int bin, int first, int end) {
  const Sample<W> a = axis.sample(bin, first);
  Sample<W> b{};
  if (first + 1 < end) b = axis.sample(bin, first + 1);
  SamplePair<W> pair{{a.low, a.high, b.low, b.high},
                     {a.low_weight, a.high_weight, b.low_weight, b.high_weight}};
#pragma unroll
  for (int later = 2; later < 4; ++later) {
#pragma unroll
    for (int earlier = 0; earlier < 2; ++earlier) {
      if (pair.cells[earlier] != pair.cells[later]) continue;
      pair.weights[earlier] += pair.weights[later];
      pair.weights[later] = 0;
    }
  }
  return pair;
}

// Calls body(down, across) on pairs that together cover an element's samples.
template <class W, class Body>
__device__ __forceinline__ void for_each_pairing(const AlignAxes<W>& axes, Element element, Body body) {
  const Span rows = axes.y.samples_near(element.y, {0, axes.y.size});
  const Span columns = axes.x.samples_near(element.x, {0, axes.x.size});
#pragma unroll 1
  for (int row = rows.begin; row < rows.end; row += 2) {
    const SamplePair<W> down = sample_pair(axes.y, element.y, row, rows.end);
#pragma unroll 1
    for (int column = columns.begin; column < columns.end; column += 2) {
      body(down, sample_pair(axes.x, element.x, column, columns.end));
    }
  }
}

// These two functions compute the weight that sample_at gives one cell. The first moves a sample onto the
// map, or far from every cell.
template <class W>
__device__ __forceinline__ W clamp_sample(W raw, W size) {
  return (raw >= -1) & (raw <= size) ? fmin(fmax(raw, W(0)), size - 1) : -2;
}

template <class W>
__device__ __forceinline__ W weight_on(W cell, W at) {
  return fmax(fmin(at - (cell - 1), (cell + 1) - at), W(0));
}

template <class Shape, class W = typename Shape::W>
struct AlignElements : Linear<Shape> {
  Sampling sampling;

  __device__ __forceinline__ Window reach(const Pooling& p, const Roi<W>& roi, Window bins) const {
    const auto [y, x] = align_axes(p, roi, sampling);
    return {y.reach(bins.y), x.reach(bins.x)};
  }

  template <class T, class Partial>
  __device__ __forceinline__ bool element(const Pooling& p, const Roi<W>& roi, Element element,
                                          const T* plane, Partial& result) const {
    constexpr int kCells = SamplePair<W>::kCells;
    const uint32_t width = p.levels[roi.level].width, cell_bytes = cell_bytes_of<T>(p.levels[roi.level]);
    result.value = 0;
    for_each_pairing(align_axes(p, roi, sampling), element,
                     [&](const SamplePair<W>& down, const SamplePair<W>& across) {
#pragma unroll
                       for (int i = 0; i < kCells; ++i) {
                         if (down.weights[i] == 0) continue;
                         T values[kCells] = {};
#pragma unroll
                         for (int j = 0; j < kCells; ++j) {
                           if (across.weights[j] != 0)
                             values[j] = *cell_at(plane, down.cells[i] * width + across.cells[j], cell_bytes);
                         }
                         W row = 0;
#pragma unroll
                         for (int j = 0; j < kCells; ++j) row = fma(across.weights[j], widen(values[j]), row);
                         result.value = fma(down.weights[i], row, result.value);
                       }
                     });
    return true;
  }

  __device__ __forceinline__ void add_gradient(const Pooling& p, const Roi<W>& roi, Element element, W* plane,
                                               W grad) const {
    const uint32_t width = p.levels[roi.level].width, cell_bytes = cell_bytes_of<W>(p.levels[roi.level]);
    for_each_pairing(align_axes(p, roi, sampling), element,
                     [&](const SamplePair<W>& down, const SamplePair<W>& across) {
#pragma unroll
                       for (int i = 0; i < SamplePair<W>::kCells; ++i) {
                         if (down.weights[i] == 0) continue;
#pragma unroll
                         for (int j = 0; j < SamplePair<W>::kCells; ++j) {
                           if (across.weights[j] == 0) continue;
                           atomicAdd(cell_at(plane, down.cells[i] * width + across.cells[j], cell_bytes),
                                     down.weights[i] * grad * across.weights[j]);
                         }
                       }
                     });
  }
};

}  // namespace roiops::cuda
