// The forward pass of any pooling op. A block takes one RoI, a slab of channels and up to 49 bins, whose
// geometry it works out once into shared memory. An op supplies that geometry (`describe`) and the value of
// one bin for a few channels (`pool`). A level's cells must be evenly spaced, less than 4 GB apart.
#pragma once

#include "common/pooling.h"
#include "cuda/launch.cuh"

namespace roiops::cuda {

// 7x7, 14x14 and 28x28 outputs are whole multiples of this, and each of the seven warps gets seven bins.
// It is odd, so rows of this length start in different shared-memory banks.
constexpr int kBlockBins = 49;
constexpr int kForwardThreads = 7 * kWarp;
// Left to itself, the compiler spills registers or serialises loads to fit one more block.
template <class T>
constexpr int kForwardBlocksPerSm = sizeof(T) == 8 ? 1 : 3;
template <class T>
constexpr int kPlanarBlocksPerSm = sizeof(T) == 8 ? 1 : 2;

template <class T>
constexpr int kPackSize = 16 / sizeof(T);
constexpr int kPlanarSlab = 64;

template <class W>
__device__ __forceinline__ Roi<W> checked_roi(const Pooling& p, int64_t index) {
  const Roi<W> roi = read_roi<W>(p, index);
  assert(roi.has_image && "roiops: a RoI's image index is not a whole number within the batch");
  return roi;
}

// A place in the output.
struct Element {
  int64_t roi;
  int channel, bin;
};

// Which part of the output a block computes.
struct ForwardBlock {
  int64_t roi;
  int first_bin, bins, all_bins;
  Span channels;
};

inline int64_t forward_blocks(const Pooling& p, int slab) {
  return p.roi_count * ceil_div(p.channels, slab) * ceil_div(p.bins_y * p.bins_x, kBlockBins);
}

__device__ __forceinline__ ForwardBlock forward_block(const Pooling& p, int slab) {
  const int all_bins = p.bins_y * p.bins_x;
  const unsigned parts = ceil_div(all_bins, kBlockBins), slabs = ceil_div(p.channels, slab);
  const int first_bin = blockIdx.x % parts * kBlockBins, first_channel = blockIdx.x / parts % slabs * slab;
  return {blockIdx.x / parts / slabs,
          first_bin,
          lesser(kBlockBins, all_bins - first_bin),
          all_bins,
          {first_channel, lesser(first_channel + slab, p.channels)}};
}

// Fills `table`, with a barrier after it. If the RoI cannot be pooled, fills the block's output with NaN
// instead and returns false to every thread.
template <class T, class Op>
__device__ __forceinline__ bool begin_block(const Pooling& p, const Op& op, const ForwardBlock& block,
                                            const Roi<Work<T>>& roi, typename Op::Bin* table) {
  if (!roi.usable()) {
    for (int i = threadIdx.x; i < block.channels.size() * block.bins; i += kForwardThreads) {
      const int channel = block.channels.begin + i / block.bins, bin = block.first_bin + i % block.bins;
      static_cast<T*>(p.pooled)[(block.roi * p.channels + channel) * block.all_bins + bin] = narrow<T>(NAN);
      op.skip(p, {block.roi, channel, bin});
    }
    return false;
  }
  if (static_cast<int>(threadIdx.x) < block.bins) {
    const int bin = block.first_bin + threadIdx.x;
    table[threadIdx.x] = op.describe(p, roi, bin / p.bins_x, bin % p.bins_x);
  }
  __syncthreads();
  return true;
}

// Both readers take a cell's number in row order, which makes an address one multiply-add.
template <class T>
__device__ __forceinline__ const T* cell_at(const T* plane, uint32_t cell, uint32_t cell_bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(plane) + uint64_t{cell} * cell_bytes);
}

template <class T>
__device__ __forceinline__ uint32_t cell_bytes_of(const Level& level) {
  return static_cast<uint32_t>(level.column_stride * sizeof(T));
}

// Reads 16 bytes of neighbouring channels.
template <class T>
struct PackReader {
  static constexpr int kChannels = kPackSize<T>;
  static constexpr bool kWhole = true;
  const T* data;
  uint32_t cell_bytes;

  __device__ __forceinline__ Pack<T, kChannels> operator()(uint32_t cell) const {
    return *reinterpret_cast<const Pack<T, kChannels>*>(cell_at(data, cell, cell_bytes));
  }
};

// Reads the `present` first of four channels, wherever they lie.
template <class T>
struct PlaneReader {
  static constexpr int kChannels = 4;
  static constexpr bool kWhole = false;
  const T* data;
  uint32_t cell_bytes;
  int64_t channel_stride;
  int present;

  __device__ __forceinline__ Pack<T, kChannels> operator()(uint32_t cell) const {
    Pack<T, kChannels> values;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      values.at[c] = c < present ? *cell_at(data + c * channel_stride, cell, cell_bytes) : T{};
    }
    return values;
  }
};

// Whether every level can be read in packs, with enough of them to occupy a fair part of a warp.
template <class T>
bool reads_in_packs(const Pooling& p) {
  bool packs = p.channels % kPackSize<T> == 0 && p.channels >= 8 * kPackSize<T>;
  for (int i = 0; i < p.level_count; ++i) {
    const Level& level = p.levels[i];
    packs = packs && level.channel_stride == 1 && reinterpret_cast<uintptr_t>(level.data) % 16 == 0 &&
            (level.image_stride | level.column_stride) % kPackSize<T> == 0;
  }
  return packs;
}

template <class T, class Bin>
struct ChannelLastShared {
  Bin table[kBlockBins];
  // Indexed by a channel's place in its pack, then by lane, so that a warp's writes miss each other's banks.
  T staged[kPackSize<T>][kWarp][kBlockBins];
};

// A warp takes a bin with its lanes along channels, so each load is 512 contiguous bytes of the map and
// every loop is the same for all lanes. Bins pass through shared memory because the output is channel-major.
template <class T, class Op>
__device__ __forceinline__ void pool_channel_last(const Pooling& p, const Op& op) {
  constexpr int kPack = kPackSize<T>;
  using Shared = ChannelLastShared<T, typename Op::Bin>;
  ROIOPS_SHARED(Shared, shared);
  const ForwardBlock block = forward_block(p, kPack * kWarp);
  const Roi<Work<T>> roi = checked_roi<Work<T>>(p, block.roi);
  if (!begin_block<T>(p, op, block, roi, shared.table)) return;

  const int lane = threadIdx.x % kWarp, channel = block.channels.begin + lane * kPack;
  if (channel < block.channels.end) {
    const Level& level = p.levels[roi.level];
    const PackReader<T> read{plane_of<const T>(level, roi.image, channel), cell_bytes_of<T>(level)};
    for (int bin = threadIdx.x / kWarp; bin < block.bins; bin += kForwardThreads / kWarp) {
      Work<T> values[kPack];
      op.pool(p, roi, shared.table[bin], read, {block.roi, channel, block.first_bin + bin}, values);
#pragma unroll
      for (int c = 0; c < kPack; ++c) shared.staged[c][lane][bin] = narrow<T>(values[c]);
    }
  }
  __syncthreads();

  // A thread keeps to one bin and one place in the pack, so that both of its addresses move in fixed steps.
  // Where the block has all the bins, consecutive threads write consecutive elements.
  constexpr int kAtOnce = kForwardThreads / kBlockBins;
  const int bin = threadIdx.x % kBlockBins, first = threadIdx.x / kBlockBins;
  if (bin >= block.bins || first >= kAtOnce) return;
  T* out = static_cast<T*>(p.pooled) +
           (block.roi * p.channels + block.channels.begin + first) * block.all_bins + block.first_bin + bin;
#pragma unroll
  for (int c = 0; c < kPack * kWarp; c += kAtOnce, out += int64_t{kAtOnce} * block.all_bins) {
    if (c + first >= block.channels.size()) break;
    *out = shared.staged[c % kPack + first % kPack][c / kPack + first / kPack][bin];
  }
}

template <class Bin>
struct PlanarShared {
  Bin table[kBlockBins];
};

// For any other layout: lanes run along bins, which are neighbours both in a plane and in the output.
template <class T, class Op>
__device__ __forceinline__ void pool_planar(const Pooling& p, const Op& op) {
  constexpr int kGroup = PlaneReader<T>::kChannels;
  using Shared = PlanarShared<typename Op::Bin>;
  ROIOPS_SHARED(Shared, shared);
  const ForwardBlock block = forward_block(p, kPlanarSlab);
  const Roi<Work<T>> roi = checked_roi<Work<T>>(p, block.roi);
  if (!begin_block<T>(p, op, block, roi, shared.table)) return;

  const Level& level = p.levels[roi.level];
  for (int i = threadIdx.x; i < ceil_div(block.channels.size(), kGroup) * block.bins; i += kForwardThreads) {
    const int channel = block.channels.begin + i / block.bins * kGroup,
              bin = block.first_bin + i % block.bins;
    const PlaneReader<T> read{plane_of<const T>(level, roi.image, channel), cell_bytes_of<T>(level),
                              level.channel_stride, block.channels.end - channel};
    Work<T> values[kGroup];
    op.pool(p, roi, shared.table[i % block.bins], read, {block.roi, channel, bin}, values);
    T* out = static_cast<T*>(p.pooled) + (block.roi * p.channels + channel) * block.all_bins + bin;
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      if (c < read.present) out[int64_t{c} * block.all_bins] = narrow<T>(values[c]);
    }
  }
}

template <class T, class Op>
void launch_forward(void (*channel_last)(Pooling, Op), void (*planar)(Pooling, Op), const Pooling& p, Op op,
                    Stream stream) {
  if (reads_in_packs<T>(p)) {
    launch(channel_last, forward_blocks(p, kPackSize<T> * kWarp), kForwardThreads, stream, p, op);
  } else {
    launch(planar, forward_blocks(p, kPlanarSlab), kForwardThreads, stream, p, op);
  }
}

}  // namespace roiops::cuda
