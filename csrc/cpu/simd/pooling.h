// Both passes of any pooling op. Lanes run along channels: the tile's window is copied into a slab once,
// every RoI is served from it, and bins are transposed in registers on their way to or from the tensor. An op
// supplies pool(view, bin, out) and spread(view, bin, grad), each written once for both views below.
#pragma once

#include "cpu/simd/slab.h"

namespace roiops::cpu::ROIOPS_ISA {

// One bin of one RoI, for the channels that a view holds.
struct Bin {
  int64_t roi;
  int y, x;
  Span channels;
};

template <class W, int kVectors, bool kNan>
struct SlabView {
  using Scalar = W;
  using Value = Vector<W>;
  using Index = Lanes<std::make_unsigned_t<Integer<W>>, W>;
  static constexpr int kWidth = kLanes<W>, kDepth = kVectors;
  static constexpr bool kMayHoldNan = kNan;

  Value* slab;
  int64_t width, origin;

  ROIOPS_INLINE explicit SlabView(const PoolingTask& task)
      : slab(static_cast<Value*>(task.slab)),
        width(task.tile.window.x.size()),
        origin(task.tile.window.y.begin * width + task.tile.window.x.begin) {}

  ROIOPS_INLINE Value* at(int y, int x) const { return slab + (y * width + x - origin) * kDepth; }
  ROIOPS_INLINE static Value read(const Value* cell, int v) { return cell[v]; }
};

// One channel of the map itself.
template <class T>
struct PlaneView {
  using Scalar = Work<T>;
  using Value = Scalar;
  using Index = uint32_t;
  static constexpr int kWidth = 1, kDepth = 1;
  static constexpr bool kMayHoldNan = true;

  T* plane;
  int64_t row_stride, column_stride;

  ROIOPS_INLINE PlaneView(const PoolingTask& task, int channel) {
    const Level& level = task.problem.levels[task.tile.level];
    plane = plane_of<T>(level, task.tile.image, channel);
    row_stride = level.row_stride;
    column_stride = level.column_stride;
  }

  ROIOPS_INLINE T* at(int y, int x) const { return plane + y * row_stride + x * column_stride; }
  ROIOPS_INLINE static Value read(const T* cell, int) { return widen(*cell); }
};

// Bins cross between slab layout and tensor layout this many at a time, or fewer, which stays in L1.
constexpr int kBinsAtOnce = 64;

ROIOPS_INLINE int even_share_of_bins(int bins) { return ceil_div(bins, ceil_div(bins, kBinsAtOnce)); }

ROIOPS_INLINE void advance(Bin& bin, int bins_x) {
  if (++bin.x == bins_x) bin.x = 0, ++bin.y;
}

ROIOPS_INLINE int64_t next_roi(const Tile& tile, int64_t i) {
  return tile.rois[lesser(i + 1, tile.roi_count - 1)];
}

// The pooled tensor is seldom in cache. Asking at every bin for a share of the next RoI's hides the wait.
template <int kBytes>
ROIOPS_INLINE void prefetch_next(uintptr_t& ahead) {
  for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(reinterpret_cast<void*>(ahead + line));
  ahead += kBytes;
}

template <class T, class View, class Op>
void pool_from_slab(const PoolingTask& task, Span channels, const Op op) {
  constexpr int kDepth = View::kDepth, kCellBytes = kDepth * kLanes<Work<T>> * sizeof(T);
  const Pooling& p = task.problem;
  const View view(task);
  const int bins = p.bins_y * p.bins_x, share = even_share_of_bins(bins), bins_x = p.bins_x;
  typename View::Value results[kBinsAtOnce * kDepth];
  for (int i = share * kDepth; i < kLanes<Work<T>> * kDepth; ++i) results[i] = typename View::Value{};
  for (int64_t i = 0; i < task.tile.roi_count; ++i) {
    Bin bin{task.tile.rois[i], 0, 0, channels};
    T* out = static_cast<T*>(p.pooled) + (bin.roi * p.channels + channels.begin) * bins;
    uintptr_t ahead =
        reinterpret_cast<uintptr_t>(out + (next_roi(task.tile, i) - bin.roi) * p.channels * bins);
    for (int first = 0; first < bins; first += share) {
      const int count = lesser(share, bins - first);
      for (int b = 0; b < count; ++b, advance(bin, bins_x)) {
        prefetch_next<kCellBytes>(ahead);
        op.pool(view, bin, results + b * kDepth);
      }
      from_slab<kDepth, T>(results, {out + first, 1, bins, count, channels.size()});
    }
  }
}

// Calls body(view, bin, element) for each element of the pooled tensor that the task covers.
template <class T, class Body>
void in_place(const PoolingTask& task, Body body) {
  const Pooling& p = task.problem;
  const int bins = p.bins_y * p.bins_x, bins_x = p.bins_x;
  for (int64_t i = 0; i < task.tile.roi_count; ++i) {
    for (int channel = task.channels.begin; channel < task.channels.end; ++channel) {
      const PlaneView<T> view(task, channel);
      Bin bin{task.tile.rois[i], 0, 0, {channel, channel + 1}};
      T* pooled = static_cast<T*>(p.pooled) + (bin.roi * p.channels + channel) * bins;
      for (int b = 0; b < bins; ++b, advance(bin, bins_x)) body(view, bin, pooled[b]);
    }
  }
}

template <class W>
bool holds_nan(const Vector<W>* values, int64_t count) {
  Lanes<Integer<W>, W> seen{};
  for (int64_t i = 0; i < count; ++i) seen |= values[i] != values[i];
  bool any = false;
  for (int lane = 0; lane < kLanes<W>; ++lane) any |= seen[lane] != 0;
  return any;
}

// An op with kMindsNan gets a quicker view of slabs that hold none.
template <class T, class Op>
void pool_forward(const PoolingTask& task, const Op& op) {
  using W = Work<T>;
  if (task.tile.in_place) {
    return in_place<T>(task, [op](const PlaneView<T>& view, const Bin& bin, T& out) {
      W result;
      op.pool(view, bin, &result);
      out = narrow<T>(result);
    });
  }
  for_each_slab<W>(task.channels, [&](auto depth, Span channels) {
    constexpr int kDepth = decltype(depth)::value;
    bool nan = false;
    for_each_strip<const T>(task, channels, [&](const Strip<const T>& strip, int64_t first_cell) {
      Vector<W>* cells = static_cast<Vector<W>*>(task.slab) + first_cell * kDepth;
      to_slab<kDepth, T>(strip, cells);
      if (Op::kMindsNan && !nan) nan = holds_nan<W>(cells, strip.cells * kDepth);
    });
    nan ? pool_from_slab<T, SlabView<W, kDepth, Op::kMindsNan>>(task, channels, op)
        : pool_from_slab<T, SlabView<W, kDepth, false>>(task, channels, op);
  });
}

template <class W, int kDepth, class Op>
void spread_into_slab(const PoolingTask& task, Span channels, const Op op) {
  const Pooling& p = task.problem;
  const SlabView<W, kDepth, false> view(task);
  const int bins = p.bins_y * p.bins_x, share = even_share_of_bins(bins), bins_x = p.bins_x;
  const auto grad_of = [&](int64_t roi) {
    return static_cast<const W*>(p.pooled) + (roi * p.channels + channels.begin) * bins;
  };
  Vector<W> grads[kBinsAtOnce * kDepth];
  for (int64_t i = 0; i < task.tile.roi_count; ++i) {
    Bin bin{task.tile.rois[i], 0, 0, channels};
    uintptr_t ahead = reinterpret_cast<uintptr_t>(grad_of(next_roi(task.tile, i)));
    for (int first = 0; first < bins; first += share) {
      const int count = lesser(share, bins - first);
      to_slab<kDepth, W>({grad_of(bin.roi) + first, 1, bins, count, channels.size()}, grads);
      for (int b = 0; b < count; ++b, advance(bin, bins_x)) {
        prefetch_next<kDepth * sizeof(Vector<W>)>(ahead);
        op.spread(view, bin, grads + b * kDepth);
      }
    }
  }
}

// The window of the gradient comes into the slab, is added to there, and goes back. So each cell sums its
// RoIs in order, whatever the tiles are.
template <class W, class Op>
void pool_backward(const PoolingTask& task, const Op& op) {
  if (task.tile.in_place) {
    return in_place<W>(
        task, [op](const PlaneView<W>& view, const Bin& bin, W grad) { op.spread(view, bin, &grad); });
  }
  for_each_slab<W>(task.channels, [&](auto depth, Span channels) {
    constexpr int kDepth = decltype(depth)::value;
    Vector<W>* slab = static_cast<Vector<W>*>(task.slab);
    if (task.tile.first) {
      memset(slab, 0, task.tile.window.cells() * kDepth * sizeof(Vector<W>));
    } else {
      for_each_strip<const W>(task, channels, [&](const Strip<const W>& strip, int64_t first_cell) {
        to_slab<kDepth, W>(strip, slab + first_cell * kDepth);
      });
    }
    spread_into_slab<W, kDepth>(task, channels, op);
    for_each_strip<W>(task, channels, [&](const Strip<W>& strip, int64_t first_cell) {
      from_slab<kDepth, W>(slab + first_cell * kDepth, strip);
    });
  });
}

}  // namespace roiops::cpu::ROIOPS_ISA
