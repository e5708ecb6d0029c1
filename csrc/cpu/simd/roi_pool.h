// The maximum of a bin, and its gradient.
#pragma once

#include "common/roi_pool.h"
#include "cpu/simd/pooling.h"

namespace roiops::cpu::ROIOPS_ISA {

// Index is a vector of unsigned integers, or one. Only the first `present` entries are touched.
template <class Entry, class Index>
ROIOPS_INLINE void store_indices(Entry* to, Index indices, int present) {
  if constexpr (std::is_integral_v<Index>) {
    *to = static_cast<Entry>(indices);
  } else {
    constexpr int kCount = sizeof indices / sizeof indices[0];
    const auto entries = convert<typename VectorOf<Entry, kCount>::type>(indices);
    present >= kCount ? memcpy(to, &entries, sizeof entries) : memcpy(to, &entries, present * sizeof(Entry));
  }
}

template <class Index, class Entry>
ROIOPS_INLINE Index load_indices(const Entry* from, int present) {
  if constexpr (std::is_integral_v<Index>) {
    return *from;
  } else {
    constexpr int kCount = sizeof(Index) / sizeof(Index{}[0]);
    typename VectorOf<Entry, kCount>::type entries{};
    present >= kCount ? memcpy(&entries, from, sizeof entries)
                      : memcpy(&entries, from, present * sizeof(Entry));
    return convert<Index>(entries);
  }
}

template <bool kRecord>
class MaxOfBin {
 public:
  static constexpr bool kMindsNan = true;

  MaxOfBin(const PoolingTask& task, const Span* spans, Argmax argmax)
      : spans_(spans),
        argmax_(argmax),
        bins_y_(task.problem.bins_y),
        bins_x_(task.problem.bins_x),
        channels_(task.problem.channels),
        width_(task.problem.levels[task.tile.level].width),
        first_cell_(task.problem.levels[task.tile.level].first_cell) {}

  template <class View>
  ROIOPS_INLINE void pool(const View& view, const Bin& bin, typename View::Value* out) const {
    typename View::Index winners[View::kDepth];
    scan(view, window_of(bin), out, winners);
    if constexpr (kRecord) {
      for_each_winner<View>(
          bin, [&](int v, auto* place, int present) { store_indices(place, winners[v], present); });
    }
  }

  // Every cell of the bin is offered the gradient, and takes it in the channels where it won. That is more
  // work than going straight to the winners, but it is vector work, and no address depends on the argmax.
  template <class View>
  ROIOPS_INLINE void spread(const View& view, const Bin& bin,
                            const typename View::Value* __restrict grad) const {
    using Index = typename View::Index;
    Index winners[View::kDepth] = {};
    for_each_winner<View>(
        bin, [&](int v, auto* place, int present) { winners[v] = load_indices<Index>(place, present); });
    const Window window = window_of(bin);
    for (int y = window.y.begin; y < window.y.end; ++y) {
      Index index = index_of<View>(y, window.x.begin);
      for (int x = window.x.begin; x < window.x.end; ++x, index += 1) {
        auto* cell = view.at(y, x);
#pragma GCC unroll 8
        for (int v = 0; v < View::kDepth; ++v)
          cell[v] += winners[v] == index ? grad[v] : typename View::Value{};
      }
    }
  }

 private:
  ROIOPS_INLINE Window window_of(const Bin& bin) const {
    const Span* roi = spans_ + bin.roi * (bins_y_ + bins_x_);
    return {roi[bin.y], roi[bins_y_ + bin.x]};
  }

  template <class View>
  ROIOPS_INLINE typename View::Index index_of(int y, int x) const {
    return splat<typename View::Index>(first_cell_ + y * width_ + x);
  }

  // Calls body(v, place, present) with the place in the argmax of each vector that holds channels.
  template <class View, class Body>
  ROIOPS_INLINE void for_each_winner(const Bin& bin, Body body) const {
    argmax_.narrow ? for_each_entry<View>(static_cast<uint16_t*>(argmax_.data), bin, body)
                   : for_each_entry<View>(static_cast<uint32_t*>(argmax_.data), bin, body);
  }

  template <class View, class Entry, class Body>
  ROIOPS_INLINE void for_each_entry(Entry* entries, const Bin& bin, Body body) const {
    constexpr int kChannels = View::kDepth * View::kWidth;
    const int64_t bins = bins_y_ * bins_x_, index = bin.y * bins_x_ + bin.x;
    if (kChannels < kArgmaxGroup || bin.channels.size() < kChannels) {
#pragma GCC unroll 8
      for (int v = 0; v < View::kDepth; ++v) {
        const int channel = bin.channels.begin + v * View::kWidth;
        if (channel >= bin.channels.end) break;
        const ArgmaxRun run = argmax_run(bin.roi, channel, channels_, bins);
        body(v, entries + run.first + index * run.step, bin.channels.end - channel);
      }
      return;
    }
    // Whole groups are reached in fixed steps. The next RoI's are fetched meanwhile.
    Entry* line = entries + (bin.roi * channels_ + bin.channels.begin) * bins + index * kArgmaxGroup;
#pragma GCC unroll 8
    for (int c = 0; c < kChannels; c += View::kWidth) {
      Entry* place = line + (c & -kArgmaxGroup) * bins + c % kArgmaxGroup;
      if (c % kArgmaxGroup == 0) __builtin_prefetch(place + channels_ * bins);
      body(c / View::kWidth, place, View::kWidth);
    }
  }

  template <class View>
  ROIOPS_INLINE void scan(const View& view, Window window, typename View::Value* out,
                          typename View::Index* winners) const {
    using Value = typename View::Value;
    using Index = typename View::Index;
    if (window.empty()) {
#pragma GCC unroll 8
      for (int v = 0; v < View::kDepth; ++v) out[v] = Value{}, winners[v] = splat<Index>(kNoCell);
      return;
    }
    Value best[View::kDepth];
#pragma GCC unroll 8
    for (int v = 0; v < View::kDepth; ++v) {
      best[v] = View::read(view.at(window.y.begin, window.x.begin), v);
      winners[v] = index_of<View>(window.y.begin, window.x.begin);
    }
    for (int y = window.y.begin, x = window.x.begin + 1; y < window.y.end; ++y, x = window.x.begin) {
      Index index = index_of<View>(y, x);
      for (; x < window.x.end; ++x, index += 1) {
        const auto* cell = view.at(y, x);
#pragma GCC unroll 8
        for (int v = 0; v < View::kDepth; ++v) {
          const Value value = View::read(cell, v);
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
    for (int v = 0; v < View::kDepth; ++v) out[v] = best[v];
  }

  const Span* spans_;
  Argmax argmax_;
  int bins_y_, bins_x_, channels_;
  uint32_t width_, first_cell_;
};

inline void roi_pool_forward(const PoolingTask& task, const Span* spans, Argmax argmax) {
  with_element_type(task.problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    argmax.data ? pool_forward<T>(task, MaxOfBin<true>(task, spans, argmax))
                : pool_forward<T>(task, MaxOfBin<false>(task, spans, argmax));
  });
}

inline void roi_pool_backward(const PoolingTask& task, const Span* spans, Argmax argmax) {
  const MaxOfBin<true> op(task, spans, argmax);
  with_work_type(task.problem.dtype, [&](auto zero) { pool_backward<decltype(zero)>(task, op); });
}

}  // namespace roiops::cpu::ROIOPS_ISA
