// The weighted sum of a bin's cells, and its gradient.
#pragma once

#include "cpu/simd/pooling.h"

namespace roiops::cpu::ROIOPS_ISA {

template <class W>
class MeanOfBin {
 public:
  static constexpr bool kMindsNan = false;

  MeanOfBin(const Pooling& p, Taps taps)
      : taps_(static_cast<const Tap<W>*>(taps.taps)),
        starts_(taps.starts),
        bins_y_(p.bins_y),
        bins_x_(p.bins_x) {}

  template <class View>
  ROIOPS_INLINE void pool(const View& view, const Bin& bin, typename View::Value* out) const {
    typename View::Value sums[View::kDepth] = {};
    for_each_cell(view, bin, [&](const auto* cell, W weight) {
#pragma GCC unroll 8
      for (int v = 0; v < View::kDepth; ++v) sums[v] += weight * View::read(cell, v);
    });
#pragma GCC unroll 8
    for (int v = 0; v < View::kDepth; ++v) out[v] = sums[v];
  }

  template <class View>
  ROIOPS_INLINE void spread(const View& view, const Bin& bin, const typename View::Value* grad) const {
    typename View::Value held[View::kDepth];
#pragma GCC unroll 8
    for (int v = 0; v < View::kDepth; ++v) held[v] = grad[v];
    for_each_cell(view, bin, [&](auto* cell, W weight) {
#pragma GCC unroll 8
      for (int v = 0; v < View::kDepth; ++v) cell[v] += weight * held[v];
    });
  }

 private:
  template <class View, class Body>
  ROIOPS_INLINE void for_each_cell(const View& view, const Bin& bin, Body body) const {
    const int64_t* roi = starts_ + bin.roi * (bins_y_ + bins_x_);
    const Tap<W>*last_y = taps_ + roi[bin.y + 1], *first_x = taps_ + roi[bins_y_ + bin.x],
          *last_x = taps_ + roi[bins_y_ + bin.x + 1];
    for (const Tap<W>* y = taps_ + roi[bin.y]; y != last_y; ++y) {
      const Tap<W> down = *y;
      for (const Tap<W>* x = first_x; x != last_x; ++x)
        body(view.at(down.cell, x->cell), down.weight * x->weight);
    }
  }

  const Tap<W>* taps_;
  const int64_t* starts_;
  int bins_y_, bins_x_;
};

inline void roi_align_forward(const PoolingTask& task, Taps taps) {
  with_element_type(task.problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    pool_forward<T>(task, MeanOfBin<Work<T>>(task.problem, taps));
  });
}

inline void roi_align_backward(const PoolingTask& task, Taps taps) {
  with_work_type(task.problem.dtype, [&](auto zero) {
    using W = decltype(zero);
    pool_backward<W>(task, MeanOfBin<W>(task.problem, taps));
  });
}

}  // namespace roiops::cpu::ROIOPS_ISA
