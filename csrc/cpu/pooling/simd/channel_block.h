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

// These two are compiled once for all ops, in channel_block.cpp.
//
// Lanes past the strip's channels become 0. A short strip is padded with zeros to a vector's worth of cells.
template <int kDepth, class T>
void to_channel_block(Strip<const T> from, Vector<Work<T>>* channel_block);

// `to` has consecutive cells or consecutive channels. The channel block must have room for a vector's worth
// of cells.
template <int kDepth, class T>
void from_channel_block(const Vector<Work<T>>* channel_block, Strip<T> to);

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
