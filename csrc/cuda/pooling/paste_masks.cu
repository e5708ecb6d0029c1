// Most of the output is zeros, so the kernel is shaped as a fill: a warp writes one row of one image, in
// 16-byte packs. Rows may have any length, so the packs are aligned in memory and not to the row.
#include "common/pooling/paste_masks.h"
#include "cuda/launch.cuh"

namespace roiops::cuda {
namespace {

constexpr int kRowsPerBlock = 4;

template <class T>
__global__ void __launch_bounds__(kRowsPerBlock* kWarp)
    paste_masks_forward(const __grid_constant__ PasteMasks p, unsigned blocks_per_mask) {
  constexpr int kPack = 16 / sizeof(T);
  const int64_t index = blockIdx.x / blocks_per_mask;
  const int y = blockIdx.x % blocks_per_mask * kRowsPerBlock + threadIdx.x / kWarp;
  if (y >= p.height) return;
  const Pasted<T> mask(p, index);
  const bool covered = mask.down.covers(y);
  const auto blend = covered ? mask.down.at(y) : Blend<Work<T>>{};
  T* const row = static_cast<T*>(p.out) + (index * p.height + y) * p.width;
  const int skew = reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T);
  for (int x = int(threadIdx.x % kWarp) * kPack - skew; x < p.width; x += kWarp * kPack) {
    Pack<T, kPack> pack{};
    if (covered && x + kPack > mask.across.begin && x < mask.across.end) {
#pragma unroll
      for (int k = 0; k < kPack; ++k) {
        if (!mask.across.covers(x + k)) continue;
        const auto column = mask.across.at(x + k);
        pack.at[k] = narrow<T>(blend.of(mask.along(blend.cell, column), mask.along(blend.cell + 1, column)));
      }
    }
    if (x >= 0 && x + kPack <= p.width) {
      *reinterpret_cast<Pack<T, kPack>*>(row + x) = pack;
    } else {
#pragma unroll
      for (int k = 0; k < kPack; ++k) {
        if (x + k >= 0 && x + k < p.width) row[x + k] = pack.at[k];
      }
    }
  }
}

}  // namespace

void paste_masks(const PasteMasks& p, Stream stream) {
  const unsigned blocks_per_mask = ceil_div(p.height, kRowsPerBlock);
  with_element_type(p.dtype, [&](auto zero) {
    launch(paste_masks_forward<decltype(zero)>, p.count * blocks_per_mask, kRowsPerBlock * kWarp, stream, p,
           blocks_per_mask);
  });
}

}  // namespace roiops::cuda
