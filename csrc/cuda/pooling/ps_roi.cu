// Position-sensitive pooling. No two bins of a RoI read the same channel, so a block has nothing to share
// going forward, and a thread takes each element. The threads go through all RoIs for one channel, which
// stays in L1. The backward pass does the same with atomics, unless gathering is faster or the call must be
// deterministic. Then it goes to pooling_gather.cuh.
#include "common/pooling/ps_roi.h"
#include "cuda/pooling/pooling_forward.cuh"
#include "cuda/pooling/pooling_gather.cuh"
#include "cuda/pooling/roi_align.cuh"

namespace roiops::cuda {
namespace {

template <class W>
struct PositionSensitive : Upright<W> {
  static constexpr bool kPositionSensitive = true;
};

template <class W>
struct PsRoiAlign : AlignElements<PositionSensitive<W>> {
  struct RoiTilePair {
    Pack<W, 4> at;  // if the ratio is 2: the samples down, then those across
    AlignAxes<W> axes;
    int bin_y, bin_x;
  };

  __device__ __forceinline__ Window describe(const Pooling& p, const Roi<W>& roi, Window bin,
                                             RoiTilePair& pair) const {
    const AlignAxes<W> axes = align_axes(p, roi, this->sampling);
    const auto at = [](const AlignAxis<W>& axis, Span bins, int index) {
      return clamp_sample(axis.position(bins.begin, index), W(axis.size));
    };
    pair.axes = axes, pair.bin_y = bin.y.begin, pair.bin_x = bin.x.begin;
    if (this->sampling.ratio == 2)
      pair.at = {{at(axes.y, bin.y, 0), at(axes.y, bin.y, 1), at(axes.x, bin.x, 0), at(axes.x, bin.x, 1)}};
    return {axes.y.reach(bin.y), axes.x.reach(bin.x)};
  }

  template <class Add>
  __device__ __forceinline__ void for_each_bin(const Pooling&, const RoiTilePair& pair, int y, int x,
                                               Add add) const {
    W down, across;
    if (this->sampling.ratio == 2) {
      const Pack<W, 4> samples = pair.at;
      down = (weight_on(W(y), samples.at[0]) + weight_on(W(y), samples.at[1])) / 2;
      across = (weight_on(W(x), samples.at[2]) + weight_on(W(x), samples.at[3])) / 2;
    } else {
      down = pair.axes.y.weight(pair.bin_y, y), across = pair.axes.x.weight(pair.bin_x, x);
    }
    if (down != 0 && across != 0) add(0, down * across);
  }
};

template <class W>
struct PsRoiPool : Linear<PositionSensitive<W>> {
  struct RoiTilePair {
    W share;
  };

  __device__ __forceinline__ static Window reach(const Pooling& p, const Roi<W>& roi, Window bins) {
    const PsPoolAxes<W> axes = ps_pool_axes(p, roi);
    return {axes.y.cells(bins.y), axes.x.cells(bins.x)};
  }

  __device__ __forceinline__ static Window cells_of(const Pooling& p, const Roi<W>& roi, int y, int x) {
    return reach(p, roi, {{y, y + 1}, {x, x + 1}});
  }

  __device__ __forceinline__ static W area(Window cells) { return W(cells.y.size()) * W(cells.x.size()); }

  template <class T, class Partial>
  __device__ __forceinline__ bool element(const Pooling& p, const Roi<W>& roi, Element element,
                                          const T* plane, Partial& result) const {
    const Window cells = cells_of(p, roi, element.y, element.x);
    if (cells.empty()) return false;
    const uint32_t width = p.levels[0].width, cell_bytes = cell_bytes_of<T>(p.levels[0]);
    W sum = 0;
#pragma unroll 1
    for (int y = cells.y.begin; y < cells.y.end; ++y) {
#pragma unroll 1
      for (int x = cells.x.begin; x < cells.x.end; x += 4) {
        T values[4] = {};
        each<4>([&](int i) {
          if (x + i < cells.x.end) values[i] = *cell_at(plane, y * width + x + i, cell_bytes);
        });
        each<4>([&](int i) { sum += widen(values[i]); });
      }
    }
    result.value = sum / area(cells);
    return true;
  }

  __device__ __forceinline__ void add_gradient(const Pooling& p, const Roi<W>& roi, Element element, W* plane,
                                               W grad) const {
    const Window cells = cells_of(p, roi, element.y, element.x);
    if (cells.empty()) return;
    const uint32_t width = p.levels[0].width, cell_bytes = cell_bytes_of<W>(p.levels[0]);
    const W part = grad / area(cells);
#pragma unroll 1
    for (int y = cells.y.begin; y < cells.y.end; ++y) {
#pragma unroll 1
      for (int x = cells.x.begin; x < cells.x.end; ++x)
        atomicAdd(cell_at(plane, y * width + x, cell_bytes), part);
    }
  }

  __device__ __forceinline__ Window describe(const Pooling& p, const Roi<W>& roi, Window bin,
                                             RoiTilePair& pair) const {
    const Window cells = cells_of(p, roi, bin.y.begin, bin.x.begin);
    pair.share = 1 / greater(area(cells), W(1));
    return cells;
  }

  template <class Add>
  __device__ __forceinline__ void for_each_bin(const Pooling&, const RoiTilePair& pair, int, int,
                                               Add add) const {
    add(0, pair.share);
  }
};

template <class T, class Op>
void backward(const Pooling& p, Op op, const Queue& queue) {
  // A tile writes one bin's channels, which lie far apart in a channel-last map. With few RoIs most is zeros.
  const bool tiles = p.roi_count <= tuning::kPsTileMaxRois ? !is_channel_last(p.levels[0])
                                                           : p.channels >= tuning::kPsTileMinChannels;
  linear_backward<T>(p, op, sizeof(T) == 2 && tiles, queue);
}

}  // namespace

void ps_roi_align_forward(const Pooling& p, int ratio, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    forward_by_elements<T>(p, PsRoiAlign<Work<T>>{{{}, ps_sampling(ratio)}}, queue.stream);
  });
}

void ps_roi_align_backward(const Pooling& p, int ratio, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    backward<T>(p, PsRoiAlign<Work<T>>{{{}, ps_sampling(ratio)}}, queue);
  });
}

void ps_roi_pool_forward(const Pooling& p, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    forward_by_elements<T>(p, PsRoiPool<Work<T>>{}, queue.stream);
  });
}

void ps_roi_pool_backward(const Pooling& p, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    backward<T>(p, PsRoiPool<Work<T>>{}, queue);
  });
}

}  // namespace roiops::cuda
