// The transposes between a tensor's layout and a channel block's.
#include "cpu/pooling/simd/channel_block.h"

namespace roiops::cpu::ROIOPS_ISA {

// Covers `cells` with block(first) for a vector's worth of them, where the last block moves back to stay
// inside. One or two left over, as from 7x7 bins, are not worth a block and go to single(cell).
template <int kStep, class Block, class Single>
ROIOPS_INLINE void in_blocks(int64_t cells, Block block, Single single) {
  const int64_t end = cells % kStep <= kStep / 8 ? cells / kStep * kStep : cells;
  for (int64_t cell = 0; cell < end; cell += kStep) block(greater<int64_t>(lesser(cell, end - kStep), 0));
  for (int64_t cell = end; cell < cells; ++cell) single(cell);
}

template <int kDepth, class T>
__attribute__((flatten)) void to_channel_block(const Strip<const T> from, Vector<Work<T>>* channel_block) {
  using W = Work<T>;
  constexpr int L = kLanes<W>;
  if (from.channel_stride == 1) {
    for (int64_t cell = 0; cell < from.cells; ++cell) {
      const T* channels = from.data + cell * from.cell_stride;
      for (int v = 0; v < kDepth; ++v)
        channel_block[cell * kDepth + v] = load_up_to(channels + v * L, from.channels - v * L);
    }
    return;
  }
  for (int v = 0; v < kDepth; ++v) {
    const int present = lesser(from.channels - v * L, L);
    const T* planes = from.data + v * L * from.channel_stride;
    const auto single = [&](int64_t cell) {
      Vector<W>& lanes = channel_block[cell * kDepth + v] = Vector<W>{};
      for (int i = 0; i < present; ++i)
        lanes[i] = widen(planes[i * from.channel_stride + cell * from.cell_stride]);
    };
    const auto move = [&](auto whole, auto prefetches) {
      const auto block = [&](int64_t cell) {
        Vector<W> rows[L];
#pragma GCC unroll 16
        for (int i = 0; i < L; ++i) {
          rows[i] = whole.value || i < present
                        ? load_up_to(planes + i * from.channel_stride + cell, whole.value ? L : from.cells)
                        : Vector<W>{};
          if (whole.value && prefetches.value)
            __builtin_prefetch(planes + i * from.channel_stride + cell + from.ahead, 0, 2);
        }
        transpose<W>(rows);
#pragma GCC unroll 16
        for (int i = 0; i < L; ++i) (channel_block + cell * kDepth + v)[i * kDepth] = rows[i];
      };
      in_blocks<L>(from.cells, block, single);
    };
    if (from.cell_stride == 1 && present > 0) {
      constexpr std::true_type kYes;
      constexpr std::false_type kNo;
      present < L || from.cells < L ? move(kNo, kNo) : from.ahead ? move(kYes, kYes) : move(kYes, kNo);
    } else {
      for (int64_t cell = 0; cell < from.cells; ++cell) single(cell);
    }
  }
}

template <int kDepth, class T>
__attribute__((flatten)) void from_channel_block(const Vector<Work<T>>* channel_block, const Strip<T> to) {
  using W = Work<T>;
  constexpr int L = kLanes<W>;
  if (to.channel_stride == 1) {
    for (int64_t cell = 0; cell < to.cells; ++cell) {
      for (int v = 0; v * L < to.channels; ++v)
        store_up_to(to.data + cell * to.cell_stride + v * L, channel_block[cell * kDepth + v],
                    to.channels - v * L);
    }
    return;
  }
  for (int v = 0; v * L < to.channels; ++v) {
    const int present = lesser(to.channels - v * L, L);
    T* planes = to.data + v * L * to.channel_stride;
    const auto move = [&](auto whole) {
      const auto single = [&](int64_t cell) {
        for (int i = 0; i < (whole.value ? L : present); ++i)
          planes[i * to.channel_stride + cell] = narrow<T>(channel_block[cell * kDepth + v][i]);
      };
      const auto block = [&](int64_t cell) {
        Vector<W> rows[L];
#pragma GCC unroll 16
        for (int i = 0; i < L; ++i) rows[i] = (channel_block + cell * kDepth + v)[i * kDepth];
        transpose<W>(rows);
#pragma GCC unroll 16
        for (int i = 0; i < L; ++i) {
          if (whole.value || i < present)
            store_up_to(planes + i * to.channel_stride + cell, rows[i], whole.value ? L : to.cells);
        }
      };
      in_blocks<L>(to.cells, block, single);
    };
    present == L&& to.cells >= L ? move(std::true_type{}) : move(std::false_type{});
  }
}

#define ROIOPS_INSTANTIATE(kDepth, T)                                          \
  template void to_channel_block<kDepth, T>(Strip<const T>, Vector<Work<T>>*); \
  template void from_channel_block<kDepth, T>(const Vector<Work<T>>*, Strip<T>);
#define ROIOPS_BOTH_DEPTHS(T) ROIOPS_INSTANTIATE(1, T) ROIOPS_INSTANTIATE(kChannelBlockVectors, T)

ROIOPS_BOTH_DEPTHS(Half)
ROIOPS_BOTH_DEPTHS(BFloat16)
ROIOPS_BOTH_DEPTHS(float)
ROIOPS_BOTH_DEPTHS(double)

}  // namespace roiops::cpu::ROIOPS_ISA
