// Copies a pooling op's levels to channel-last, for maps that so many RoIs read that the copy is worthwhile.
#pragma once

#include "cuda/pooling/pooling.cuh"

namespace roiops::cuda {

// A block transposes 32 channels of 64 cells through shared memory.
constexpr int kTransposeThreads = 256, kTransposeCells = 64;

template <class T>
struct TransposeShared {
  T values[kWarp][kTransposeCells + (sizeof(T) == 2 ? 2 : 1)];
};

template <class T>
__global__ void __launch_bounds__(kTransposeThreads)
    pooling_forward_transpose(const Level from, int channels, Divisor channel_blocks, Divisor runs, T* to) {
  constexpr int kWarps = kTransposeThreads / kWarp;
  ROIOPS_SHARED(TransposeShared<T>, shared);
  const uint32_t lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp,
                 cells = static_cast<uint32_t>(from.height) * from.width;
  uint32_t image = blockIdx.x;
  const uint32_t first_cell = runs.divmod(image) * kTransposeCells,
                 first_channel = channel_blocks.divmod(image) * kWarp;
  const uint32_t cell_bytes = cell_bytes_of<T>(from),
                 last = lesser<uint32_t>(cells - first_cell, kTransposeCells) - 1;
  T values[kWarp / kWarps][kTransposeCells / kWarp];
#pragma unroll
  for (int c = 0; c < kWarp / kWarps; ++c) {
    const T* plane =
        plane_of<const T>(from, image, lesser<int>(first_channel + c * kWarps + warp, channels - 1));
#pragma unroll
    for (int i = 0; i < kTransposeCells / kWarp; ++i)
      values[c][i] = load(cell_at(plane, first_cell + lesser(i * kWarp + lane, last), cell_bytes));
  }
#pragma unroll
  for (int c = 0; c < kWarp / kWarps; ++c) {
#pragma unroll
    for (int i = 0; i < kTransposeCells / kWarp; ++i)
      shared.values[c * kWarps + warp][i * kWarp + lane] = values[c][i];
  }
  __syncthreads();
  if (static_cast<int>(first_channel + lane) >= channels) return;
  to = in_register(to + (int64_t{image} * cells + first_cell + warp) * channels + first_channel + lane);
#pragma unroll
  for (uint32_t i = 0; i < kTransposeCells; i += kWarps) {
    if (i + warp <= last) *cell_at(to, i, channels * sizeof(T)) = shared.values[lane][i + warp];
  }
}

template <class T>
Pooling channel_last_copy(Pooling p, const Allocate& allocate, Stream stream) {
  for (int i = 0; i < p.level_count; ++i) {
    Level& level = p.levels[i];
    const int64_t cells = int64_t{level.height} * level.width,
                  runs = ceil_div<int64_t>(cells, kTransposeCells),
                  channel_blocks = ceil_div(p.channels, kWarp);
    T* copy = static_cast<T*>(allocate(elements_in(p, level) * sizeof(T)));
    launch(pooling_forward_transpose<T>, p.images * channel_blocks * runs, kTransposeThreads, stream, level,
           p.channels, Divisor::of(channel_blocks), Divisor::of(runs), copy);
    level.data = copy, level.image_stride = cells * p.channels, level.channel_stride = 1;
    level.row_stride = int64_t{level.width} * p.channels, level.column_stride = p.channels;
  }
  return p;
}

}  // namespace roiops::cuda
