// Moves elements between tensors of any strides and channel blocks, in which a cell is kDepth vectors of
// channels.
#pragma once

#include "cpu/pooling/pooling_tasks.h"
#include "cpu/simd/vector.h"

namespace roiops::cpu::ROIOPS_ISA {

// A run of cells in a tensor.
template <class T>
struct Strip {
  T* data;
  int64_t cell_stride, channel_stride;
  int64_t cells;
  int channels;
  int64_t ahead = 0;  // if not 0, reading an element prefetches the one this much further on
};

// Covers `cells` with block(first) for a vector's worth of them, where the last block moves back to stay
// inside. One or two left over, as from 7x7 bins, are not worth a block and go to single(cell).
template <int kStep, class Block, class Single>
ROIOPS_INLINE void in_blocks(int64_t cells, Block block, Single single) {
  const int64_t end = cells % kStep <= kStep / 8 ? cells / kStep * kStep : cells;
  for (int64_t cell = 0; cell < end; cell += kStep) block(greater<int64_t>(lesser(cell, end - kStep), 0));
  for (int64_t cell = end; cell < cells; ++cell) single(cell);
}

// Lanes past the strip's channels become 0. A short strip is padded with zeros to a vector's worth of cells.
template <int kDepth, class T>
__attribute__((flatten, noinline)) void to_channel_block(const Strip<const T> from,
                                                         Vector<Work<T>>* channel_block) {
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

// `to` has consecutive cells or consecutive channels. The channel block must have room for a vector's worth
// of cells.
template <int kDepth, class T>
__attribute__((flatten, noinline)) void from_channel_block(const Vector<Work<T>>* channel_block,
                                                           const Strip<T> to) {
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

// A window's rows are too short and too many for the hardware prefetcher.
template <class T>
ROIOPS_INLINE void prefetch(const Strip<T>& strip) {
  const bool planar = strip.cell_stride == 1;
  if (!planar && strip.channel_stride != 1) return;
  const int64_t runs = planar ? strip.channels : strip.cells,
                step = planar ? strip.channel_stride : strip.cell_stride;
  const int64_t length = planar ? strip.cells : strip.channels;
  for (int64_t run = 0; run < runs; ++run) {
    for (int64_t i = 0; i < length; i += 64 / sizeof(T)) __builtin_prefetch(strip.data + run * step + i);
  }
}

// Calls body(strip, first_cell) for the rows of a tile's window, joined where they follow each other.
template <class T, class Body>
ROIOPS_INLINE void for_each_strip(const PoolingTask& task, Span channels, Body body) {
  const Level& level = task.call.problem.levels[task.tile.level];
  const Window window = task.tile.window;
  if (window.empty()) return;
  const int64_t width = window.x.size();
  const int rows = level.row_stride == width * level.column_stride ? ceil_div<int64_t>(48, width) : 1;
  T* corner = plane_of<T>(level, task.tile.image, channels.begin) + window.x.begin * level.column_stride;
  // Asking for a long row of every plane at once would stall, so those are prefetched as they are transposed.
  const bool gradually = std::is_const_v<T> && level.column_stride == 1 && width * sizeof(T) >= 256;
  for (int y = window.y.begin; y < window.y.end; y += rows) {
    const int64_t cells = lesser(rows, window.y.end - y) * width;
    if (y + rows < window.y.end && !gradually) {
      const int64_t next = lesser(rows, window.y.end - y - rows) * width;
      prefetch(Strip<T>{corner + (y + rows) * level.row_stride, level.column_stride, level.channel_stride,
                        next, channels.size()});
    }
    body(Strip<T>{corner + y * level.row_stride, level.column_stride, level.channel_stride, cells,
                  channels.size(), gradually ? rows * level.row_stride : 0},
         (y - window.y.begin) * width);
  }
}

// Calls body(depth, channels) for the channel blocks that cover a task's channels.
template <class W, class Body>
ROIOPS_INLINE void for_each_channel_block(Span channels, Body body) {
  if (fills_deep_channel_block(channels.size(), kLanes<W>))
    return body(Constant<kChannelBlockVectors>{}, channels);
  for (int first = channels.begin; first < channels.end; first += kLanes<W>) {
    body(Constant<1>{}, Span{first, lesser(first + kLanes<W>, channels.end)});
  }
}

}  // namespace roiops::cpu::ROIOPS_ISA
