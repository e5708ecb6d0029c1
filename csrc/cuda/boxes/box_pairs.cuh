// Helpers for kernels that go through all pairs of two sets of boxes, of which usually few overlap.
#pragma once

#include "common/boxes/rotated_box.h"
#include "cuda/idioms.cuh"
#include "cuda/tuning.cuh"
#include "cuda/unrolled.cuh"

namespace roiops::cuda {

// The threads of a block, which has at most as many boxes of each set in shared memory.
constexpr int kPairThreads = 256;

template <class W>
struct alignas(16) AlignedBox {
  Box<W> box;
};

// The number of blocks that fills this GPU.
inline int64_t enough_blocks() {
  return tuning::kIouBlocksPerSm * device_attribute(cudaDevAttrMultiProcessorCount);
}

// Whether a thread for each pair, which takes so many blocks, beats tiles.
template <class Problem>
bool little_to_share(const Problem& p, int64_t blocks, int64_t enough) {
  return lesser(p.rows, p.columns) <= tuning::kIouPairwiseMaxSide ||
         p.rows * p.columns <= tuning::kIouPairwiseMaxPairs ||
         blocks * tuning::kIouBlocksPerSm <= enough * tuning::kIouPairwiseMaxBlocksPerSm;
}

// How the matrices divide into tiles.
struct Tiling {
  int rows, columns;
  Divisor images, across;
  int64_t blocks;

  template <class Problem>
  static Tiling of(const Problem& p, int rows, int columns) {
    const int64_t across = ceil_div<int64_t>(p.columns, columns);
    const auto divisor = [](int64_t value) {
      return Divisor::of(lesser<int64_t>(value, INT32_MAX));
    };  // or no launch
    return {rows, columns, divisor(p.images), divisor(across),
            p.images * across * ceil_div<int64_t>(p.rows, rows)};
  }
};

// A block's part of one image's matrix. A thread keeps to a column, and takes every `rows_at_once`th row. So
// consecutive threads write consecutive elements if the tile is as wide as a narrow matrix.
struct Tile {
  int64_t image, top, left;
  unsigned rows, columns, rows_at_once;

  template <class Problem>
  __device__ __forceinline__ Tile(const Problem& p, const Tiling& tiling) {
    uint32_t place = blockIdx.x;
    image = tiling.images.divmod(place);
    left = int64_t{tiling.across.divmod(place)} * tiling.columns;
    top = int64_t{place} * tiling.rows;
    rows = static_cast<unsigned>(lesser<int64_t>(tiling.rows, p.rows - top));
    columns = static_cast<unsigned>(lesser<int64_t>(tiling.columns, p.columns - left));
    rows_at_once = kPairThreads / columns;
  }
};

// Bit k says whether `mine` may overlap others[first + k * step], for those below `end`: at most 32.
template <class W>
__device__ __forceinline__ uint32_t overlap_mask(const Box<W>& mine, const AlignedBox<W>* others,
                                                 unsigned first, unsigned step, unsigned end) {
  constexpr int kAtOnce = 4;
  uint32_t bits = 0;
  unsigned k = 0;
#pragma unroll 1
  for (; first + (kAtOnce - 1) * step < end; first += kAtOnce * step, k += kAtOnce) {
    Box<W> boxes[kAtOnce];
    uint32_t some = 0;
    each<kAtOnce>([&](int j) { boxes[j] = others[first + j * step].box; });
    each<kAtOnce>([&](int j) { some |= may_overlap(mine, boxes[j]) ? 1u << j : 0; });
    bits |= some << k;
  }
#pragma unroll 1
  for (; first < end; first += step, ++k) bits |= may_overlap(mine, others[first].box) ? 1u << k : 0;
  return bits;
}

// A pair's place among the boxes in shared memory.
struct Pair {
  static constexpr unsigned kNextRow = kPairThreads;
  unsigned number;

  __device__ __forceinline__ unsigned row() const { return number / kNextRow; }
  __device__ __forceinline__ unsigned column() const { return number % kNextRow; }
};

// Spreads a warp's pairs over its lanes, so that they all work however few of them found any. A lane supplies
// the pair `first + k * step` for each bit k. In each round the whole warp calls work(has, pair, consumers),
// where `consumers` has a bit for each lane that got a pair from this one.
struct PairBalancer {
  uint16_t pairs[kPairThreads];

  template <class Work>
  __device__ __forceinline__ void distribute(uint32_t bits, Pair first, unsigned step, Work work) {
    const unsigned lane = threadIdx.x % kWarp;
    uint16_t* slots = pairs + (threadIdx.x - lane);
    for (uint32_t producers = __ballot_sync(kAllLanes, bits); producers;) {
      uint32_t consumers = 0;
      unsigned size = 0;
      do {
        const unsigned place = size + __popc(producers & ((1u << lane) - 1));
        if (bits && place < kWarp) {
          slots[place] = static_cast<uint16_t>(first.number + (__ffs(bits) - 1) * step);
          consumers |= 1u << place;
          bits &= bits - 1;
        }
        size += __popc(producers);
        producers = __ballot_sync(kAllLanes, bits);
      } while (producers && size < kWarp);
      __syncwarp();
      const Pair pair{lane < size ? slots[lane] : 0u};
      __syncwarp();
      work(lane < size, pair, consumers);
    }
  }
};

}  // namespace roiops::cuda
