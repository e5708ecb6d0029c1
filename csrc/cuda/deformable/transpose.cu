// Transposes matrices and converts their type, a tile at a time through shared memory.
#include "common/deformable/deform_conv2d.h"
#include "cuda/deformable/deformable.cuh"

namespace roiops::cuda {
namespace {

constexpr int kTileRows = kWarp, kTileColumns = 2 * kWarp;

template <class W>
struct TransposedTile {
  W at[kTileRows][kTileColumns + 1];
};

// Calls `body` with a value of the type that `dtype` names, whose working precision is W.
template <class W, class Body>
__device__ __forceinline__ void with_stored_type(DType dtype, Body body) {
  if constexpr (std::is_same_v<W, float>) {
    if (dtype == DType::kFloat16) return body(Half{});
    if (dtype == DType::kBFloat16) return body(BFloat16{});
  }
  body(W{});
}

template <class W>
__global__ void __launch_bounds__(kDeformableThreads, kDeformableBlocks<W>)
    deformable_transpose(const Transposition p, const Divisor across, const Divisor down) {
  constexpr int kEach = kTileRows * kTileColumns / kDeformableThreads;
  ROIOPS_SHARED(TransposedTile<W>, tile);
  uint32_t matrix = blockIdx.x;
  const uint32_t left = across.divmod(matrix) * kTileColumns, top = down.divmod(matrix) * kTileRows;
  const uint32_t rows = p.rows, columns = p.columns;
  const int64_t first = int64_t{matrix} * rows * columns;
  with_stored_type<W>(p.from_dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kStep = kDeformableThreads / kTileColumns;
    const uint32_t row = threadIdx.x / kTileColumns, column = threadIdx.x % kTileColumns;
    const T* from = static_cast<const T*>(p.from) + first + lesser(left + column, columns - 1);
    T values[kEach];
    each<kEach>([&](int k) {
      values[k] = load(cell_at(from, lesser(top + row + k * kStep, rows - 1) * columns, sizeof(T)));
    });
    each<kEach>([&](int k) { tile.at[row + k * kStep][column] = widen(values[k]); });
  });
  __syncthreads();
  const uint32_t row = threadIdx.x % kTileRows;
  if (top + row >= rows) return;
  with_stored_type<W>(p.to_dtype, [&](auto element) {
    using T = decltype(element);
    T* to = static_cast<T*>(p.to) + first + top + row;
    each<kEach>([&](int k) {
      const uint32_t column = threadIdx.x / kTileRows + k * kDeformableWarps;
      if (left + column < columns)
        *cell_at(to, (left + column) * rows, sizeof(T)) = narrow<T>(tile.at[row][column]);
    });
  });
}

}  // namespace

void transpose(const Transposition& p, Stream stream) {
  const int64_t across = ceil_div<int64_t>(p.columns, kTileColumns),
                down = ceil_div<int64_t>(p.rows, kTileRows);
  if (across * down == 0) return;
  with_work_type(p.from_dtype, [&](auto work) {
    launch(deformable_transpose<decltype(work)>, p.batch * across * down, kDeformableThreads, stream, p,
           Divisor::of(across), Divisor::of(down));
  });
}

}  // namespace roiops::cuda
