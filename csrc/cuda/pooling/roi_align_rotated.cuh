// One bin of rotated RoIAlign, for the kernels that take one element at a time.
#pragma once

#include "common/pooling/roi_align_rotated.h"
#include "cuda/pooling/pooling.cuh"
#include "cuda/unrolled.cuh"

namespace roiops::cuda {

template <class Real>
struct Rotated {
  using W = Real;
  static constexpr bool kPositionSensitive = false;

  __device__ __forceinline__ static RotatedRoi<W> read(const Pooling& p, int64_t index) {
    return read_rotated_roi<W>(p, index);
  }
};

// The four cells around a sample, in row order.
template <class W, int kCount = 4>
struct Corners {
  uint32_t cells[kCount];
  W weights[kCount];

  // `upper` and `lower` are the numbers of column 0 in the sample's two rows.
  __device__ __forceinline__ static Corners of(const RotatedSample<W>& sample, uint32_t upper,
                                               uint32_t lower) {
    const Sample<W>&y = sample.y, &x = sample.x;
    return {{upper + x.low, upper + x.high, lower + x.low, lower + x.high},
            {y.low_weight * x.low_weight, y.low_weight * x.high_weight, y.high_weight * x.low_weight,
             y.high_weight * x.high_weight}};
  }

  __device__ __forceinline__ static Corners on_map(const RotatedSample<W>& sample, uint32_t width) {
    return of(sample, sample.y.low * width, sample.y.high * width);
  }

  __device__ __forceinline__ Corners<W, 2> column(bool right) const {
    const auto pick = [&](auto left_one, auto right_one) { return right ? right_one : left_one; };
    return {{pick(cells[0], cells[1]), pick(cells[2], cells[3])},
            {pick(weights[0], weights[1]), pick(weights[2], weights[3])}};
  }
};

template <class W>
struct RotatedElements : Linear<Rotated<W>> {
  int ratio;

  __device__ __forceinline__ Window reach(const Pooling& p, const RotatedRoi<W>& roi, Window bins) const {
    return rotated_grid(p, roi, ratio).reach(bins);
  }

  template <class Body>
  __device__ __forceinline__ void for_each_sample(const Pooling& p, const RotatedRoi<W>& roi, Element element,
                                                  Body body) const {
    const RotatedGrid<W> grid = rotated_grid(p, roi, ratio);
    grid.for_each_sample(element.y, element.x, grid.whole_map(), [&](const RotatedSample<W>& sample) {
      body(Corners<W>::on_map(sample, grid.width));
    });
  }

  template <class T, class Partial>
  __device__ __forceinline__ bool element(const Pooling& p, const RotatedRoi<W>& roi, Element element,
                                          const T* plane, Partial& result) const {
    const uint32_t cell_bytes = cell_bytes_of<T>(p.levels[roi.level]);
    result.value = 0;
    for_each_sample(p, roi, element, [&](const Corners<W>& corners) {
      T values[4];
      each<4>([&](int i) {
        values[i] = corners.weights[i] != 0 ? *cell_at(plane, corners.cells[i], cell_bytes) : T{};
      });
      each<4>([&](int i) { result.value = fma(corners.weights[i], widen(values[i]), result.value); });
    });
    return true;
  }

  __device__ __forceinline__ void add_gradient(const Pooling& p, const RotatedRoi<W>& roi, Element element,
                                               W* plane, W grad) const {
    const uint32_t cell_bytes = cell_bytes_of<W>(p.levels[roi.level]);
    for_each_sample(p, roi, element, [&](const Corners<W>& corners) {
      each<4>([&](int i) {
        if (corners.weights[i] != 0)
          atomicAdd(cell_at(plane, corners.cells[i], cell_bytes), corners.weights[i] * grad);
      });
    });
  }
};

}  // namespace roiops::cuda
