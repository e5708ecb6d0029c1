// The forward pass of any pooling op. Lanes run along channels: the tile's window is copied into a slab
// once, every RoI is pooled from it, and the bins are transposed back in registers. An op supplies
// pool(cells, bin, out), written once for both views below.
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
  static constexpr int kDepth = kVectors;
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
  using Scalar = Work<std::remove_const_t<T>>;
  using Value = Scalar;
  using Index = uint32_t;
  static constexpr int kDepth = 1;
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
    // The output is seldom in cache. Fetching it while pooling hides most of the wait.
    uintptr_t ahead = reinterpret_cast<uintptr_t>(out);
    for (int first = 0; first < bins; first += share) {
      const int count = lesser(share, bins - first);
      for (int b = 0; b < count; ++b, advance(bin, bins_x), ahead += kCellBytes) {
        for (int line = 0; line < kCellBytes; line += 64)
          __builtin_prefetch(reinterpret_cast<void*>(ahead + line), 1);
        op.pool(view, bin, results + b * kDepth);
      }
      from_slab<kDepth, T>(results, {out + first, 1, bins, count, channels.size()});
    }
  }
}

template <class T, class Op>
void pool_in_place(const PoolingTask& task, const Op op) {
  const Pooling& p = task.problem;
  const int bins = p.bins_y * p.bins_x;
  for (int64_t i = 0; i < task.tile.roi_count; ++i) {
    for (int channel = task.channels.begin; channel < task.channels.end; ++channel) {
      const PlaneView<const T> view(task, channel);
      Bin bin{task.tile.rois[i], 0, 0, {channel, channel + 1}};
      T* out = static_cast<T*>(p.pooled) + (bin.roi * p.channels + channel) * bins;
      for (int b = 0; b < bins; ++b, advance(bin, p.bins_x)) {
        Work<T> result;
        op.pool(view, bin, &result);
        out[b] = narrow<T>(result);
      }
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
  if (task.tile.in_place) return pool_in_place<T>(task, op);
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

}  // namespace roiops::cpu::ROIOPS_ISA
