// Both passes of any pooling op. Where it is faster, lanes run along channels: the tile's window is copied
// into a channel block once, every RoI is pooled from it, and bins are transposed in registers on their way
// to or from the tensor. With AVX2 or AVX-512 a large output is written past the caches.
//
// An op works out each RoI's bins once, as a record that serves all channels. It is a class template over the
// working precision, is constructed from the PoolingCall, and has these members:
//
//   read(p, index)                     gives the RoI, in the shape that the op takes
//   describe(roi, footprint, records)  sets the window and costs, writes a record, and returns its end
//   pool(view, part, bins)             sets the part's bins, from either view of views.h
//   add_gradient(view, part, bins)     adds their gradient to those cells that are in view.rows
//   shortcut<kBackward>(roi, index, view, bins)
//                                      may pool a RoI that is not worth a record, and says if it did
//   skip(index)                        is called for a RoI that is not finite, going forward
//   kPlanesAtOnce                      is how many planes `pool` takes at once
#pragma once

#include "cpu/pooling/simd/channel_block.h"
#include "cpu/pooling/simd/views.h"

namespace roiops::cpu::ROIOPS_ISA {

template <class T>
ROIOPS_INLINE T* pooled_of(const Pooling& p, int64_t roi, int channel) {
  return static_cast<T*>(p.pooled) + (roi * p.channels + channel) * p.bins_y * p.bins_x;
}

template <class T>
ROIOPS_INLINE PlaneView<T> view_of(const Level& level, int image, int channel, Span rows) {
  return {{plane_of<T>(level, image, channel), level.row_stride, level.column_stride, 0, rows},
          level.channel_stride};
}

// This is out of line, so that the rarer element types and both passes share one copy. The call costs a RoI
// with one channel up to 3%, so float32 does not take it.
template <class Op, class AnyRoi>
__attribute__((flatten, noinline)) size_t describe_finite(const Op& given_op, const AnyRoi& given_roi,
                                                          Footprint& footprint, Scratch& records) {
  const Op op = given_op;
  const AnyRoi roi = given_roi;
  return op.describe(roi, footprint, records);
}

// Returns where the RoI's record ends, which is `at` if it has none.
template <class T, class Op>
ROIOPS_INLINE size_t describe_roi(const PoolingCall& call, const Op& op, int64_t index, Footprint& footprint,
                                  Scratch& records, size_t at) {
  const Pooling& p = call.problem;
  const auto roi = Op::read(p, index);
  footprint = {index, roi.finite ? roi.level : -1, roi.image, {}, at, 0, 0};
  if (roi.finite) {
    if constexpr (std::is_same_v<T, float>) return op.describe(roi, footprint, records);
    return describe_finite(op, roi, footprint, records);
  }
  if (!call.backward) {
    for (T *out = pooled_of<T>(p, index, 0), *end = pooled_of<T>(p, index + 1, 0); out != end; ++out)
      *out = narrow<T>(NAN);
    op.skip(index);
  }
  return at;
}

// This is out of line, so that all element types share one copy for channel blocks. The local copies cannot
// alias the op's stores, and so can stay in registers. The alignment keeps its speed the same wherever the
// linker puts it.
template <bool kBackward, class Op, class View, class Bins>
__attribute__((flatten, noinline, aligned(64))) void run_part(const Op& given_op, const View& given_view,
                                                              const Part& given_part, const Bins& bins) {
  const Op op = given_op;
  const View view = given_view;
  const Part part = given_part;
  if constexpr (kBackward) {
    op.add_gradient(view, part, bins);
  } else {
    op.pool(view, part, bins);
  }
}

// Serves one RoI by planes. The view is on the part's first channel.
template <bool kBackward, class T, class E, class Op>
ROIOPS_INLINE void by_planes(const Pooling& p, const Op& op, Part part, PlaneView<E> view) {
  const int end = part.channels.end;
  const auto take = [&](auto planes) __attribute__((always_inline)) {
    for (int& channel = part.channels.begin; channel + planes.value <= end; channel += planes.value) {
      part.channels.end = channel + planes.value;
      run_part<kBackward>(op, PlaneView<E, planes.value>{view, view.channel_stride}, part,
                          PlaneBins<T>{pooled_of<T>(p, part.roi.roi, channel), p.bins_y * p.bins_x});
      view.origin -= planes.value * view.channel_stride;
    }
  };
  if constexpr (!kBackward && Op::kPlanesAtOnce > 1) take(Constant<Op::kPlanesAtOnce>{});
  take(Constant<1>{});
}

template <bool kBackward, class T, class E, class Op>
void tile_by_planes(const PoolingTask& task, const Op& op, Span channels, const PlaneView<E>& view) {
  const Pooling& p = task.call.problem;
  for (int64_t i = 0; i < task.tile.roi_count; ++i) {
    const Footprint& roi = *task.tile.rois[i];
    by_planes<kBackward, T>(
        p, op, {roi, task.records + roi.record, channels, {0, p.bins_y}, task.workspace.line}, view);
  }
}

// Bins move between the channel block's layout and the tensor's in whole rows, about this many at a time,
// which stay in L1.
constexpr int kBinsAtOnce = 64;

// An output this large would outgrow a core's share of the caches, so it is written past them, which saves
// reading its lines first.
constexpr int64_t kStreamedBytes = 8 << 20;

// Pools the tile and returns true if the output suits streaming. Each RoI's output is staged, and is written
// while the next RoI is pooled.
template <class W, class Op, class View>
bool streamed_tile(const PoolingTask& task, const Op& op, Span channels, const View& view) {
  constexpr int kDepth = View::kDepth;
  const Pooling& p = task.call.problem;
  const int64_t bins = p.bins_y * p.bins_x, roi_bytes = p.channels * bins * sizeof(W);
  const bool aligned = (reinterpret_cast<uintptr_t>(pooled_of<W>(p, 0, channels.begin)) | roi_bytes |
                        kDepth * sizeof(Vector<W>)) %
                           64 ==
                       0;
  if (!aligned || bins > kBinsAtOnce || channels.size() < kDepth * kLanes<W> ||
      p.roi_count * roi_bytes < kStreamedBytes)
    return false;
  Vector<W>* values = task.workspace.bins.hold<Vector<W>>(2 * kBinsAtOnce * kDepth);
  Vector<W>* staged = values + kBinsAtOnce * kDepth;
  Vector<W>* out = staged;
  for (int64_t i = 0; i < task.tile.roi_count; ++i) {
    const Footprint& roi = *task.tile.rois[i];
    run_part<false>(op, view, {roi, task.records + roi.record, channels, {0, p.bins_y}, task.workspace.line},
                    VectorBins<W, kDepth>{values, reinterpret_cast<uintptr_t>(out), kDepth * sizeof *out,
                                          i ? staged : nullptr});
    from_channel_block<kDepth, W>(values, {reinterpret_cast<W*>(staged), 1, bins, bins, channels.size()});
    out = reinterpret_cast<Vector<W>*>(pooled_of<W>(p, roi.roi, channels.begin));
  }
  for (int i = 0; i < bins * kDepth; ++i) stream(out + i, staged[i]);
  finish_streams();
  return true;
}

template <bool kBackward, class T, class Op, class View>
void tile_by_vectors(const PoolingTask& task, const Op& op, Span channels, const View& view) {
  using W = Work<T>;
  if constexpr (kCanStream && !kBackward && std::is_same_v<T, W>) {
    if (streamed_tile<W>(task, op, channels, view)) return;
  }
  constexpr int kDepth = View::kDepth;
  const Pooling& p = task.call.problem;
  const Tile& tile = task.tile;
  const int share = ceil_div(p.bins_y, ceil_div(p.bins_y, greater(kBinsAtOnce / p.bins_x, 1)));
  Vector<W>* values = task.workspace.bins.hold<Vector<W>>(greater(share * p.bins_x, kLanes<W>) * kDepth);
  const int64_t bins = p.bins_y * p.bins_x;
  const uintptr_t step = channels.size() * sizeof(T);
  for (int64_t i = 0; i < tile.roi_count; ++i) {
    const Footprint& roi = *tile.rois[i];
    T* pooled = pooled_of<T>(p, roi.roi, channels.begin);
    const T* next = pooled_of<T>(p, tile.rois[lesser(i + 1, tile.roi_count - 1)]->roi, channels.begin);
    for (int y = 0; y < p.bins_y; y += share) {
      const Span rows{y, lesser(y + share, p.bins_y)};
      const int first = y * p.bins_x, count = rows.size() * p.bins_x;
      if constexpr (kBackward)
        to_channel_block<kDepth, T>({pooled + first, 1, bins, count, channels.size()}, values);
      run_part<kBackward>(
          op, view, {roi, task.records + roi.record, channels, rows, task.workspace.line},
          VectorBins<W, kDepth>{values, reinterpret_cast<uintptr_t>(next) + first * step, step, nullptr});
      if constexpr (!kBackward)
        from_channel_block<kDepth, T>(values, {pooled + first, 1, bins, count, channels.size()});
    }
  }
}

template <class W, int kDepth>
ROIOPS_INLINE Cells<W> channel_block_of(const PoolingTask& task) {
  const Window window = task.tile.window;
  const int64_t across = kDepth * kLanes<W>, down = window.x.size() * across;
  W* data = task.workspace.channel_block.hold<W>((window.cells() + kLanes<W>)*across);
  return {data, down, across, window.y.begin * down + window.x.begin * across, window.y};
}

template <class T, class Op>
void forward_in_place(const PoolingTask& task, const Op& op) {
  const Level& level = task.call.problem.levels[task.tile.level];
  Span left = task.channels;
  const auto view = [&] { return view_of<T>(level, task.tile.image, left.begin, task.tile.rows); };
  const auto take = [&](auto depth) {
    using View = VectorView<T, decltype(depth)::value>;
    for (constexpr int kStep = View::kDepth * View::kWidth; left.size() >= kStep; left.begin += kStep)
      tile_by_vectors<false, T>(task, op, {left.begin, left.begin + kStep}, View{view()});
  };
  if (level.channel_stride == 1) take(Constant<kChannelBlockVectors>{}), take(Constant<1>{});
  if (!left.empty()) tile_by_planes<false, T>(task, op, left, view());
}

template <class T, class Op>
void forward_task(const PoolingTask& task, const Op& op) {
  using W = Work<T>;
  if (task.tile.in_place) return forward_in_place<T>(task, op);
  for_each_channel_block<W>(task.channels, [&](auto depth, Span channels) {
    constexpr int kDepth = decltype(depth)::value;
    const Cells<W> channel_block = channel_block_of<W, kDepth>(task);
    Lanes<Integer<W>, W> non_finite{};
    for_each_strip<const T>(task, channels, [&](const Strip<const T>& strip, int64_t first_cell) {
      Vector<W>* cells = reinterpret_cast<Vector<W>*>(channel_block.data) + first_cell * kDepth;
      to_channel_block<kDepth, T>(strip, cells);
      // These bits stay 0 only while twice each value is finite, so that a mean of such values is finite too.
      auto found = non_finite;
      for (const Vector<W>*cell = cells, *end = cells + strip.cells * kDepth; cell != end; cell += kDepth) {
        for (int v = 0; v < kDepth; ++v)
          found |= (decltype(non_finite))((cell[v] + cell[v]) - (cell[v] + cell[v]));
      }
      non_finite = found;
    });
    bool finite = true;
    for (int lane = 0; lane < kLanes<W>; ++lane) finite &= non_finite[lane] == 0;
    finite ? tile_by_vectors<false, T>(task, op, channels, VectorView<W, kDepth, true>{channel_block})
           : tile_by_vectors<false, T>(task, op, channels, VectorView<W, kDepth>{channel_block});
  });
}

// Calls body(elements, count) for each unbroken run that the task's channels have in some rows of a dense
// level.
template <class T, class Body>
ROIOPS_INLINE void for_each_run(const PoolingTask& task, Span rows, Body body) {
  const Level& level = task.call.problem.levels[task.tile.level];
  T* first = view_of<T>(level, task.tile.image, task.channels.begin, rows).at(rows.begin, 0);
  const int64_t cells = int64_t{rows.size()} * level.width, channels = task.channels.size();
  const bool planar = level.column_stride == 1;
  const int64_t runs = planar ? channels : cells, length = planar ? cells : channels;
  const int64_t step = planar ? level.channel_stride : level.column_stride;
  if (length == step) return body(first, runs * length);
  for (int64_t run = 0; run < runs; ++run) body(first + run * step, length);
}

// A 16-bit gradient is summed in a float32 copy of the window's rows.
template <class T, class Op>
void backward_in_place(const PoolingTask& task, const Op& op) {
  using W = Work<T>;
  const Level& level = task.call.problem.levels[task.tile.level];
  const Span rows = task.tile.window.y, channels = task.channels;
  if constexpr (std::is_same_v<T, W>) {
    tile_by_planes<true, T>(task, op, channels, view_of<W>(level, task.tile.image, channels.begin, rows));
  } else {
    const bool planar = level.column_stride == 1;
    const int64_t cells = int64_t{rows.size()} * level.width;
    const int64_t across = planar ? 1 : channels.size(), down = level.width * across;
    W* sums = task.workspace.channel_block.hold<W>(cells * channels.size());
    memset(sums, 0, cells * channels.size() * sizeof(W));
    tile_by_planes<true, T>(task, op, channels,
                            PlaneView<W>{{sums, down, across, rows.begin * down, rows}, planar ? cells : 1});
    for_each_run<T>(task, rows, [&](T* out, int64_t count) {
      for (int64_t i = 0; i < count; i += kLanes<W>)
        store_up_to(out + i, load_up_to(sums + i, count - i), count - i);
      sums += count;
    });
  }
}

template <class T, class Op>
void backward_task(const PoolingTask& task, const Op& op) {
  using W = Work<T>;
  const Tile& tile = task.tile;
  const Window band{tile.rows, {0, task.call.problem.levels[tile.level].width}};
  if (band.empty()) return;
  if (tile.in_place || tile.window.cells() < band.cells())
    for_each_run<T>(task, tile.rows, [](T* out, int64_t count) { memset(out, 0, count * sizeof(T)); });
  if (tile.window.empty()) return;
  if (tile.in_place) return backward_in_place<T>(task, op);
  for_each_channel_block<W>(task.channels, [&](auto depth, Span channels) {
    constexpr int kDepth = decltype(depth)::value;
    const Cells<W> channel_block = channel_block_of<W, kDepth>(task);
    memset(channel_block.data, 0, tile.window.cells() * kDepth * sizeof(Vector<W>));
    tile_by_vectors<true, T>(task, op, channels, VectorView<W, kDepth>{channel_block});
    for_each_strip<T>(task, channels, [&](const Strip<T>& strip, int64_t first_cell) {
      from_channel_block<kDepth, T>(reinterpret_cast<Vector<W>*>(channel_block.data) + first_cell * kDepth,
                                    strip);
    });
  });
}

template <template <class> class Op>
void describe(const PoolingCall& call, Footprint* footprints, Scratch& records) {
  with_element_type(call.problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Op<Work<T>> op(call);
    size_t end = 0;
    for (int64_t index = 0, count = call.problem.roi_count; index < count; ++index) {
      // A guess that saves growing in steps.
      if (index == 16) records.hold<char>(lesser<size_t>(end * (count / 12), 80 << 20), end);
      end = describe_roi<T>(call, op, index, footprints[index], records, end);
    }
  });
}

template <template <class> class Op>
void run_task(const PoolingTask& task) {
  with_element_type(task.call.problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Op<Work<T>> op(task.call);
    task.call.backward ? backward_task<T>(task, op) : forward_task<T>(task, op);
  });
}

template <template <class> class Op>
void run_unplanned(const PoolingCall& call, int64_t begin, int64_t end, Workspace& workspace) {
  const Pooling& p = call.problem;
  const auto run = [&](auto zero, auto backward) __attribute__((flatten)) {
    using T = decltype(zero);
    const Op<Work<T>> op(call);
    for (int64_t index = begin; index < end; ++index) {
      const auto roi = op.read(p, index);
      const Level& level = p.levels[roi.level];
      const PlaneView<T> view = view_of<T>(level, roi.image, 0, {0, level.height});
      const PlaneBins<T> bins{pooled_of<T>(p, index, 0), p.bins_y * p.bins_x};
      if (roi.finite && op.template shortcut<backward.value>(roi, index, view, bins)) continue;
      Footprint footprint;
      describe_roi<T>(call, op, index, footprint, workspace.bins, 0);
      const Part part{footprint, workspace.bins.data(), {0, p.channels}, {0, p.bins_y}, workspace.line};
      if (roi.finite) by_planes<backward.value, T>(p, op, part, view);
    }
  };
  call.backward ? with_work_type(p.dtype, [&](auto zero) { run(zero, std::true_type{}); })
                : with_element_type(p.dtype, [&](auto zero) { run(zero, std::false_type{}); });
}

template <template <class> class Op, decltype(PoolingKernels::complete) kComplete = nullptr>
constexpr PoolingKernels kPoolingKernels{describe<Op>, kComplete, run_task<Op>, run_unplanned<Op>};

}  // namespace roiops::cpu::ROIOPS_ISA
