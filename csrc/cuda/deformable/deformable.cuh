// What the kernels of deformable attention and convolution share. A convolution's sampling is attention with
// one level and one point for each query, so each kernel is written once, over a class `Points` that has:
//
//   p                                        the call's arguments
//   kOnePerQuery                             whether a query always has one point
//   per_query()                              the number of points of a query and head
//   levels()                                 the LevelSource of its maps
//   prepare(table)                           fills the LevelTable if it needs one, with the whole block
//   read<T>(table, id)                       gives a Point
//   write_grads<T>(table, id, point, dots)   takes each corner's dot product with the output's gradient
#pragma once

#include "common/deformable/ms_deform_attn.h"
#include "cuda/idioms.cuh"
#include "cuda/tuning.cuh"
#include "cuda/unrolled.cuh"

namespace roiops::cuda {

constexpr int kDeformableThreads = 256, kDeformableWarps = kDeformableThreads / kWarp;
// Without a minimum number of blocks, ptxas spills a few registers to fit one more block. nvcc 11.8 needs
// more registers than 13, and more still for sm_70.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 750
constexpr int kFloatBlocks = 2;
#else
constexpr int kFloatBlocks = CUDART_VERSION >= 13000 ? 4 : 3;
#endif
template <class T>
constexpr int kDeformableBlocks = sizeof(T) == 8 ? 2 : kFloatBlocks;

// A level's cells from `first_cell` to `end_cell` are all among the call's.
struct BoundedLevel {
  int height, width, first_cell, end_cell, first_point, end_point;
};

struct LevelTable {
  BoundedLevel at[kMaxAttentionLevels];
};

// The fields are those of Attention.
struct LevelSource {
  AttentionLevel levels[kMaxAttentionLevels];
  int count;
  const int64_t *shapes, *starts;

  // A level with an impossible side or start becomes empty. The whole block must call this.
  __device__ __forceinline__ void fill(LevelTable& table, int cells) const {
    static_assert(kMaxAttentionLevels == kWarp);
    constexpr int64_t kMaxSide = 1 << 24;
    if (threadIdx.x < kWarp) {
      const int index = lesser<int>(threadIdx.x, count - 1);
      const AttentionLevel& level = levels[index];
      int64_t height = level.height, width = level.width, first = level.first_cell;
      if (shapes) {
        height = shapes[2 * index], width = shapes[2 * index + 1];
        if (lesser(height, width) < 1 || greater(height, width) > kMaxSide) height = width = 0;
        first = starts ? starts[index] : warp_inclusive_sum(height * width) - height * width;
        if (first < 0 || first >= cells) height = width = first = 0;
      }
      table.at[threadIdx.x] = {int(height),       int(width),
                               int(first),        int(lesser<int64_t>(first + height * width, cells)),
                               level.first_point, level.first_point + level.points};
    }
    __syncthreads();
  }
};

// A plane is one head of one image. A block stays within one, and a plane's blocks follow one another, so
// that its map stays in the caches.
struct Plane {
  uint32_t index, image, head;
};

struct PlaneGrid {
  Divisor blocks_per_plane, heads;
  int64_t blocks;

  static PlaneGrid of(const Sampled& p, int64_t per_plane, int64_t per_block) {
    const int64_t blocks = ceil_div(per_plane, per_block);
    return {Divisor::of(blocks), Divisor::of(p.heads), blocks * p.images * p.heads};
  }

  // Also gives this block's number within the plane.
  __device__ __forceinline__ Plane plane(uint32_t& block) const {
    uint32_t index = blockIdx.x;
    block = blocks_per_plane.divmod(index);
    uint32_t image = index;
    const uint32_t head = heads.divmod(image);
    return {index, image, head};
  }
};

// Where a plane starts in a dense [images, rows, heads, channels] array.
__device__ __forceinline__ int64_t dense_start(const Sampled& p, Plane plane, int64_t rows) {
  return (plane.image * rows * p.heads + plane.head) * p.channels;
}

struct PointId {
  Plane plane;
  uint32_t query, point;
};

template <class W>
struct Point {
  int cell = 0, width = 0;  // the first corner's cell, even if that is off the map, and the level's width
  uint32_t on_map = 0;      // a bit for each corner
  Bilinear<W> between{};
  W weight = 0;
  bool inside = false;

  // Whether it reads a cell in the first (0) or second (1) of its two rows, or columns.
  __device__ __forceinline__ bool reads_row(int row) const { return on_map & 0b0011 << 2 * row; }
  __device__ __forceinline__ bool reads_column(int column) const { return on_map & 0b0101 << column; }

  __device__ __forceinline__ static Point at(W y, W x, W weight, const BoundedLevel& level,
                                             bool slope_at_edge) {
    Point point;
    point.inside =
        is_inside<W>(y, level.height, slope_at_edge) && is_inside<W>(x, level.width, slope_at_edge);
    if (!point.inside) return point;
    const W floor_y = floor(y), floor_x = floor(x);
    const int top = static_cast<int>(floor_y), left = static_cast<int>(floor_x);
    point.between = {x - floor_x, y - floor_y}, point.weight = weight;
    const int64_t first = int64_t{top} * level.width + left + level.first_cell;
    if (first >= level.end_cell) return point;
    point.cell = static_cast<int>(first), point.width = level.width;
    each<4>([&](int corner) {
      const uint32_t row = top + corner / 2, column = left + corner % 2;
      const uint32_t cell = static_cast<uint32_t>(first) + corner / 2 * level.width + corner % 2;
      if (row < uint32_t(level.height) && column < uint32_t(level.width) && cell < uint32_t(level.end_cell))
        point.on_map |= 1 << corner;
    });
    return point;
  }
};

// Adds up `sums` over the lanes that are a multiple of `apart` from each other, within each `span` lanes.
template <class W, int kCount>
__device__ __forceinline__ void sum_across(W (&sums)[kCount], uint32_t apart, uint32_t span) {
#pragma unroll 1
  for (; apart < span; apart *= 2)
    each<kCount>([&](int c) { sums[c] += __shfl_xor_sync(kAllLanes, sums[c], apart); });
}

// A lane moves 16 bytes of channels at a time if the call's layout allows, and otherwise one channel. This
// calls body(T{}, that number of channels as a constant).
template <class Body>
void with_vector(const Sampled& p, Body body) {
  with_element_type(p.dtype, [&](auto element) {
    constexpr int kVector = 16 / sizeof(element);
    const auto address = [](const void* data) { return reinterpret_cast<uintptr_t>(data); };
    const bool aligned = (address(p.value) | address(p.out) | address(p.grad_value)) % 16 == 0 &&
                         (p.channels | p.image_stride | p.cell_stride | p.head_stride) % kVector == 0;
    if (aligned) return body(element, std::integral_constant<int, kVector>{});
    body(element, std::integral_constant<int, 1>{});
  });
}

// The logarithm of `count`, rounded up, and at most that of a warp's size.
inline int lane_bits_for(int64_t count) {
  int bits = 0;
  while (1 << bits < lesser<int64_t>(count, kWarp)) ++bits;
  return bits;
}

// Gives zeros unless `wanted`.
template <int kVector, class T>
__device__ __forceinline__ Pack<T, kVector> load_channels(const T* first, uint32_t offset, bool wanted) {
  Pack<T, kVector> values{};
  const T* from = cell_at(first, offset, sizeof(T));
  if (wanted) values = load(reinterpret_cast<const Pack<T, kVector>*>(from));
  return values;
}

template <class T, int kVector>
__device__ __forceinline__ void store_channels(T* to, const Work<T> (&sums)[kVector]) {
  Pack<T, kVector> values;
  each<kVector>([&](int c) { values.at[c] = narrow<T>(sums[c]); });
  *reinterpret_cast<Pack<T, kVector>*>(to) = values;
}

}  // namespace roiops::cuda
