// The maximum of a bin.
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
    // Values and winners together would not fit in sixteen registers.
    constexpr int kAtOnce = kRecord && View::kDepth > 4 ? 4 : View::kDepth;
    for (int v = 0; v < View::kDepth; v += kAtOnce) scan<kAtOnce>(view, bin, window, v, out + v);
  }

  template <int kCount, class View>
  ROIOPS_INLINE void scan(const View& view, const Bin& bin, Window window, int first,
                          typename View::Value* out) const {
    using Value = typename View::Value;
    using Index = typename View::Index;
    const auto index_of = [&](int y, int x) {
      return splat<Index>(static_cast<Integer<typename View::Scalar>>(first_cell + y * width + x));
    };
    Value best[kCount];
    Index winner[kCount];
#pragma GCC unroll 8
    for (int v = 0; v < kCount; ++v) {
      best[v] = window.empty() ? Value{} : splat<Value>(typename View::Scalar(-INFINITY));
      winner[v] = window.empty() ? splat<Index>(-1) : index_of(window.y.begin, window.x.begin);
    }
    for (int y = window.y.begin; y < window.y.end; ++y) {
      for (int x = window.x.begin; x < window.x.end; ++x) {
        const auto* cell = view.at(y, x);
#pragma GCC unroll 8
        for (int v = 0; v < kCount; ++v) {
          const Value value = View::read(cell, first + v);
          if constexpr (View::kMayHoldNan) {
            const auto wins = beats(value, best[v]);
            winner[v] = wins ? index_of(y, x) : winner[v];
            best[v] = wins ? value : best[v];
          } else {
            winner[v] = value > best[v] ? index_of(y, x) : winner[v];
            best[v] = greater(best[v], value);
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kCount; ++v) {
      out[v] = best[v];
      if constexpr (kRecord) record<View>(bin, first + v, winner[v]);
    }
  }

  template <class View>
  ROIOPS_INLINE void record(const Bin& bin, int v, typename View::Index winner) const {
    using W = typename View::Scalar;
    uint32_t* to = argmax + ((bin.roi * bins_y + bin.y) * bins_x + bin.x) * channels + bin.channels.begin;
    if constexpr (std::is_same_v<typename View::Value, W>) {
      *to = static_cast<uint32_t>(winner);
    } else {
      const auto cells = __builtin_convertvector(winner, Lanes<uint32_t, W>);
      const int present = bin.channels.size() - v * kLanes<W>;
      if (present >= kLanes<W>) {
        memcpy(to + v * kLanes<W>, &cells, sizeof cells);
      } else {
        for (int lane = 0; lane < present; ++lane) to[v * kLanes<W> + lane] = cells[lane];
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

}  // namespace roiops::cpu::ROIOPS_ISA
