// The maximum of a bin, and its gradient.
#pragma once

#include "common/roi_pool.h"
#include "cpu/simd/pooling.h"

namespace roiops::cpu::ROIOPS_ISA {

template <bool kRecord>
struct MaxOfBin {
  static constexpr bool kMindsNan = true;

  const Span* spans;
  uint32_t* argmax;
  int bins_y, bins_x, channels;
  uint32_t width, first_cell;

  template <class View>
  ROIOPS_INLINE void pool(const View& view, const Bin& bin, typename View::Value* out) const {
    const Span* roi = spans + bin.roi * (bins_y + bins_x);
    const Window window{roi[bin.y], roi[bins_y + bin.x]};
    constexpr int kWidth = sizeof(typename View::Value) / sizeof(typename View::Scalar);
    // Values and winners together would not fit in sixteen registers.
    constexpr int kAtOnce = kRecord && View::kDepth > 4 ? 4 : View::kDepth;
    const int bins = bins_y * bins_x;
    const int64_t place = bin.y * bins_x + bin.x;
    // With whole groups of channels, the argmax is reached in fixed steps.
    const bool whole = View::kDepth * kWidth >= kArgmaxGroup && bin.channels.size() == View::kDepth * kWidth;
    uint32_t* line = kRecord && whole
                         ? argmax + (bin.roi * channels + bin.channels.begin) * bins + place * kArgmaxGroup
                         : nullptr;
#pragma GCC unroll 2
    for (int first = 0; first < View::kDepth; first += kAtOnce) {
      typename View::Index winners[kAtOnce];
      scan(view, window, first, out + first, winners);
      if (!kRecord) continue;
#pragma GCC unroll 4
      for (int v = 0; v < kAtOnce; ++v) {
        const int c = (first + v) * kWidth;
        if (whole) {
          uint32_t* to = line + int64_t{c & -kArgmaxGroup} * bins + c % kArgmaxGroup;
          if (c % kArgmaxGroup == 0) __builtin_prefetch(to + 12 * kArgmaxGroup, 1);
          record<kWidth>(to, winners[v], kWidth);
        } else if (c < bin.channels.size()) {
          const ArgmaxRun run = argmax_run(bin.roi, bin.channels.begin + c, channels, bins);
          record<kWidth>(argmax + run.first + place * run.step, winners[v], bin.channels.size() - c);
        }
      }
    }
  }

  // Scans kCount vectors of each cell, from the vector `first` on.
  template <class View, int kCount>
  ROIOPS_INLINE void scan(const View& view, Window window, int first, typename View::Value* out,
                          typename View::Index (&winners)[kCount]) const {
    using Value = typename View::Value;
    using Index = typename View::Index;
    const auto index_of = [&](int y, int x) { return splat<Index>(first_cell + y * width + x); };
    if (window.empty()) {
#pragma GCC unroll 8
      for (int v = 0; v < kCount; ++v) out[v] = Value{}, winners[v] = splat<Index>(kNoCell);
      return;
    }
    Value best[kCount];
#pragma GCC unroll 8
    for (int v = 0; v < kCount; ++v) {
      best[v] = View::read(view.at(window.y.begin, window.x.begin), first + v);
      winners[v] = index_of(window.y.begin, window.x.begin);
    }
    for (int y = window.y.begin, x = window.x.begin + 1; y < window.y.end; ++y, x = window.x.begin) {
      Index index = index_of(y, x);
      for (; x < window.x.end; ++x, index += 1) {
        const auto* cell = view.at(y, x);
#pragma GCC unroll 8
        for (int v = 0; v < kCount; ++v) {
          const Value value = View::read(cell, first + v);
          if constexpr (View::kMayHoldNan) {
            const auto wins = beats(value, best[v]);
            winners[v] = wins ? index : winners[v];
            best[v] = wins ? value : best[v];
          } else {
            const Value larger = greater(best[v], value);
            winners[v] = larger == best[v] ? winners[v] : index;
            best[v] = larger;
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kCount; ++v) out[v] = best[v];
  }

  template <int kWidth, class Index>
  ROIOPS_INLINE static void record(uint32_t* to, Index winners, int present) {
    if constexpr (kWidth == 1) {
      *to = static_cast<uint32_t>(winners);
    } else {
      const auto cells = __builtin_convertvector(winners, typename VectorOf<uint32_t, kWidth>::type);
      if (present >= kWidth) {
        memcpy(to, &cells, sizeof cells);
      } else {
        for (int lane = 0; lane < present; ++lane) to[lane] = cells[lane];
      }
    }
  }
};

inline void roi_pool_forward(const PoolingTask& task, const Span* spans, uint32_t* argmax) {
  const Pooling& p = task.problem;
  const Level& level = p.levels[task.tile.level];
  with_element_type(p.dtype, [&](auto zero) {
    const auto run = [&](auto record) {
      pool_forward<decltype(zero)>(
          task, MaxOfBin<decltype(record)::value>{spans, argmax, p.bins_y, p.bins_x, p.channels,
                                                  static_cast<uint32_t>(level.width), level.first_cell});
    };
    argmax ? run(std::true_type{}) : run(std::false_type{});
  });
}

// Each channel has its own winner, so the additions are scalar. Channels are the inner loop because
// neighbouring bins often share a winner, and back-to-back additions to one cell would wait for each other.
// `channels` lie in one group of the argmax. The strides are integers or compile-time constants.
template <class W, class CellStride, class ChannelStride>
void scatter(const PoolingTask& task, const uint32_t* argmax, Span channels, W* sums, CellStride cell_stride,
             ChannelStride channel_stride) {
  const Pooling& p = task.problem;
  const Level& level = p.levels[task.tile.level];
  const Tile tile = task.tile;
  const uint32_t first_cell = level.first_cell + static_cast<uint32_t>(tile.window.y.begin) * level.width;
  const uint32_t cells = static_cast<uint32_t>(tile.window.cells());
  const int64_t bins = p.bins_y * p.bins_x;
  for (int64_t i = 0; i < tile.roi_count; ++i) {
    const ArgmaxRun run = argmax_run(tile.rois[i], channels.begin, p.channels, bins);
    const int64_t next_roi =
        (tile.rois[lesser(i + 1, tile.roi_count - 1)] - tile.rois[i]) * p.channels * bins;
    const W* grad = static_cast<const W*>(p.pooled) + (tile.rois[i] * p.channels + channels.begin) * bins;
    const uint32_t* winners = argmax + run.first;
    for (int64_t bin = 0; bin < bins; ++bin, winners += run.step) {
      __builtin_prefetch(winners + next_roi);
      __builtin_prefetch(grad + next_roi + bin * channels.size());
      const W* value = grad + bin;
      const auto add = [&](int c) {
        const uint32_t cell = winners[c] - first_cell;
        if (__builtin_expect(cell < cells, true))
          sums[int64_t{cell} * cell_stride + c * channel_stride] += *value;
        value += bins;
      };
      if (channels.size() == kArgmaxGroup) {
#pragma GCC unroll 16
        for (int c = 0; c < kArgmaxGroup; ++c) add(c);
      } else {
        for (int c = 0; c < channels.size(); ++c) add(c);
      }
    }
  }
}

template <class W>
void to_winners(const PoolingTask& task, const uint32_t* argmax) {
  if (task.tile.window.empty()) return;
  if (task.tile.in_place) {
    const Level& level = task.problem.levels[task.tile.level];
    for (int first = task.channels.begin; first < task.channels.end; first += kArgmaxGroup) {
      W* sums = plane_of<W>(level, task.tile.image, first) + task.tile.window.y.begin * level.row_stride;
      scatter(task, argmax, {first, lesser(first + kArgmaxGroup, task.channels.end)}, sums,
              level.column_stride, level.channel_stride);
    }
    return;
  }
  for_each_slab<W, kArgmaxGroup / kLanes<W>>(task.channels, [&](auto depth, Span channels) {
    constexpr int kDepth = decltype(depth)::value;
    add_through_slab<kDepth, W>(task, channels, [&] {
      scatter(task, argmax, channels, static_cast<W*>(task.slab), Constant<kDepth * kLanes<W>>{},
              Constant<1>{});
    });
  });
}

inline void roi_pool_backward(const PoolingTask& task, const uint32_t* argmax) {
  with_work_type(task.problem.dtype, [&](auto zero) { to_winners<decltype(zero)>(task, argmax); });
}

}  // namespace roiops::cpu::ROIOPS_ISA
