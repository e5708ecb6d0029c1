// What all pooling kernels share. A level's cells must be evenly spaced, less than 4 GB apart.
//
// The fast loops have no case for NaN or for weights of 0. A block that finds a NaN does its work again by
// the exact rule, which never reads a cell of weight 0.
#pragma once

#include "common/pooling/pooling.h"
#include "cuda/idioms.cuh"
#include "cuda/tuning.cuh"

namespace roiops::cuda {

// The shape of an op's RoIs. An op derives from its shape.
template <class Real>
struct Upright {
  using W = Real;
  static constexpr bool kPositionSensitive = false;

  __device__ __forceinline__ static Roi<W> read(const Pooling& p, int64_t index) {
    return read_roi<W>(p, index);
  }
};

template <class Shape>
__device__ __forceinline__ auto checked_roi(const Pooling& p, int64_t index) {
  const auto roi = Shape::read(p, index);
  assert(roi.has_image && "roiops: a RoI's image index is not a whole number within the batch");
  return roi;
}

template <class T>
__device__ __forceinline__ uint32_t cell_bytes_of(const Level& level) {
  return in_register(static_cast<uint32_t>(level.column_stride * sizeof(T)));
}

inline int64_t elements_in(const Pooling& p, const Level& level) {
  return int64_t{p.images} * p.channels * level.height * level.width;
}

// How many bins there are for each cell of the maps.
inline double bins_per_cell(const Pooling& p) {
  double cells = 0;
  for (int i = 0; i < p.level_count; ++i)
    cells += static_cast<double>(p.levels[i].height) * p.levels[i].width;
  return static_cast<double>(p.roi_count) * p.bins_y * p.bins_x / (cells * p.images);
}

inline bool in_blocks(bool chosen) {
  const PoolingPath path = pooling_path;
  return path == PoolingPath::kChosen ? chosen : path == PoolingPath::kBlocks;
}

// A place in the output.
struct Element {
  int64_t roi;
  int channel, y, x;

  __device__ __forceinline__ int bin(const Pooling& p) const { return y * p.bins_x + x; }
  __device__ __forceinline__ int64_t offset(const Pooling& p) const {
    return (roi * p.channels + channel) * (p.bins_y * p.bins_x) + bin(p);
  }

  // The channel of the map that it reads.
  template <class Shape>
  __device__ __forceinline__ int source(const Pooling& p) const {
    return Shape::kPositionSensitive ? channel * p.bins_y * p.bins_x + bin(p) : channel;
  }
};

// Kernels take a RoI's bins a patch at a time. Patches are as equal as can be: 14x14 bins make four of 7x7.
constexpr int kPatchSide = 8;

struct Patches {
  int rows, columns;
  Divisor across, count;

  static Patches of(const Pooling& p, int most_rows) {
    const int down = ceil_div(p.bins_y, most_rows), across = ceil_div(p.bins_x, kPatchSide);
    return {ceil_div(p.bins_y, down), ceil_div(p.bins_x, across), Divisor::of(across),
            Divisor::of(down * across)};
  }

  __device__ __forceinline__ Window bins(const Pooling& p, uint32_t patch) const {
    const int left = across.divmod(patch) * columns, top = patch * rows;
    return {{top, lesser(top + rows, p.bins_y)}, {left, lesser(left + columns, p.bins_x)}};
  }
};

// For an op that keeps nothing for its backward pass.
struct NoRecorder {
  template <class Results>
  __device__ __forceinline__ void record(int, bool, const Results&) const {}
};

// The base of an op whose bins are weighted sums of cells.
template <class OfShape>
struct Linear : OfShape {
  using Shape = OfShape;

  struct Partial {
    typename Shape::W value;
  };

  __device__ __forceinline__ NoRecorder recorder(const Pooling&, Element, int) const { return {}; }
};

// These are for the kernels that give each element of the output a thread. They share no work, and so suit
// calls with too few channels, bins or RoIs to fill the other kernels' warps.
constexpr int kElementThreads = 128;
// 0 sets no minimum number of blocks. Without one, ptxas spills a float64 kernel to fit one more block.
template <class T>
constexpr int kElementBlocks = sizeof(T) == 8 ? 1 : 0;

struct Elements {
  Divisor columns, bins, channels, rois;
  int64_t count;

  static Elements of(const Pooling& p) {
    const int bins = p.bins_y * p.bins_x;
    return {Divisor::of(p.bins_x), Divisor::of(bins), Divisor::of(p.channels), Divisor::of(p.roi_count),
            p.roi_count * p.channels * bins};
  }

  int64_t blocks() const { return ceil_div<int64_t>(count, kElementThreads); }

  // Threads follow the output. A position-sensitive RoI reads each channel once, so there they go through all
  // RoIs for one channel, which stays in the L1 cache.
  template <class Shape>
  __device__ __forceinline__ Element at(int64_t offset) const {
    Element element;
    uint32_t bin;
    if (count <= INT32_MAX) {
      uint32_t rest = static_cast<uint32_t>(offset);
      if (Shape::kPositionSensitive) element.roi = rois.divmod(rest);
      bin = bins.divmod(rest);
      element.channel = Shape::kPositionSensitive ? rest : channels.divmod(rest);
      if (!Shape::kPositionSensitive) element.roi = rest;
    } else {
      const int64_t plane = offset / bins.value;
      bin = static_cast<uint32_t>(offset - plane * bins.value);
      element.roi = plane / channels.value;
      element.channel = static_cast<int>(plane - element.roi * channels.value);
    }
    element.x = columns.divmod(bin);
    element.y = bin;
    return element;
  }
};

}  // namespace roiops::cuda
