// The two kernels that read the maps at each point: the forward pass, and the gradients of the points.
//
// A group of a few lanes spans the channels, and a block's groups take neighbouring queries of one head,
// whose cells meet in the L1 cache. A group's items are the points of its query or, where a query has only
// one, a run of queries. Each lane works out the corners of one item and puts them in shared memory, and then
// the group goes through those items together.
#pragma once

#include "cuda/deformable/deformable.cuh"
#include "cuda/scratch.cuh"

namespace roiops::cuda {

struct Groups {
  PlaneGrid grid;
  int threads, lane_bits, run;  // `run` is the number of queries of a group

  // A small call gets shorter runs and then smaller blocks, so that it still reaches every SM.
  template <class Points>
  static Groups of(const Sampled& p, int lanes) {
    const int64_t wanted = tuning::kSamplingBlocksPerSm * device_attribute(cudaDevAttrMultiProcessorCount);
    const int bits = lane_bits_for(lanes);
    for (int threads = kDeformableThreads, run = Points::kOnePerQuery ? 1 << bits : 1;;) {
      const PlaneGrid grid = PlaneGrid::of(p, p.queries, (threads >> bits) * run);
      if (grid.blocks >= wanted || threads == 2 * kWarp) return {grid, threads, bits, run};
      (run > 1 ? run : threads) /= 2;
    }
  }
};

template <class W>
struct SamplingShared {
  // A gap after every eighth item puts the items that a warp's groups read together in different banks.
  static constexpr int kSlots = kDeformableThreads + kDeformableThreads / 8;
  __device__ __forceinline__ static uint32_t slot(uint32_t thread) { return thread + thread / 8; }

  Pack<int, 4> offsets[kSlots];
  Pack<W, 4> corners[kSlots];  // the bilinear weights or, going backward, the dot products
  W weights[kSlots];
  LevelTable levels;
};

// A thread's place in its group, and the group's work.
template <class T, class Points>
struct GroupMember {
  using W = Work<T>;

  Plane plane;
  uint32_t lanes, rank, leader, query, items, queries;

  __device__ __forceinline__ GroupMember(const Points& points, const Groups& groups) {
    uint32_t block;
    plane = groups.grid.plane(block);
    lanes = 1 << groups.lane_bits, rank = threadIdx.x & (lanes - 1), leader = threadIdx.x - rank;
    query = (block * (blockDim.x >> groups.lane_bits) + (threadIdx.x >> groups.lane_bits)) * groups.run;
    items = Points::kOnePerQuery ? groups.run : points.per_query();
    queries = static_cast<uint32_t>(points.p.queries);
  }

  __device__ __forceinline__ PointId id(uint32_t item) const {
    return Points::kOnePerQuery ? PointId{plane, query + item, 0} : PointId{plane, query, item};
  }
  __device__ __forceinline__ bool has(uint32_t item) const {
    return item < items && id(item).query < queries;
  }

  __device__ __forceinline__ const T* map(const Sampled& p) const {
    return static_cast<const T*>(p.value) + plane.image * p.image_stride + plane.head * p.head_stride;
  }

  // Reads an item, and shares its corners' offsets. The whole warp must call it, and then __syncwarp.
  __device__ __forceinline__ Point<W> share(const Points& points, SamplingShared<W>& shared,
                                            uint32_t item) const {
    const Point<W> point = has(item) ? points.template read<T>(shared.levels, id(item)) : Point<W>{};
    const int stride = static_cast<int>(points.p.cell_stride);
    Pack<int, 4> offsets;
    each<4>([&](int k) { offsets.at[k] = point.cells[k] < 0 ? -1 : point.cells[k] * stride; });
    __syncwarp();
    shared.offsets[shared.slot(threadIdx.x)] = offsets;
    return point;
  }
};

template <class T, int kVector, class Points>
__global__ void __launch_bounds__(kDeformableThreads, kDeformableBlocks<T>)
    deformable_forward(const __grid_constant__ Points points, const Groups groups) {
  using W = Work<T>;
  ROIOPS_SHARED(SamplingShared<W>, shared);
  points.prepare(shared.levels);
  const Sampled& p = points.p;
  const GroupMember<T, Points> member(points, groups);
  const uint32_t channels = p.channels, row_stride = p.heads * channels;
#pragma unroll 1
  for (uint32_t first_channel = 0; first_channel < channels; first_channel += member.lanes * kVector) {
    const uint32_t channel = first_channel + member.rank * kVector;
    const T* map = in_register(member.map(p) + lesser(channel, channels - kVector));
    W sums[kVector] = {};
    const auto finish = [&](uint32_t item) {
      if (channel >= channels || !member.has(item)) return;
      T* out = static_cast<T*>(p.out) + dense_start(p, member.plane, p.queries) + channel;
      store_channels(cell_at(out, member.id(item).query * row_stride, sizeof(T)), sums);
    };
#pragma unroll 1
    for (uint32_t first = 0; first < member.items; first += member.lanes) {
      const Point<W> point = member.share(points, shared, first + member.rank);
      Pack<W, 4> shares;
      each<4>([&](int k) { shares.at[k] = point.between.weight(k); });
      shared.corners[shared.slot(threadIdx.x)] = shares;
      shared.weights[shared.slot(threadIdx.x)] = point.weight;
      __syncwarp();
      const uint32_t steps = lesser(member.items - first, member.lanes);
#pragma unroll 1
      for (uint32_t step = 0; step < steps; ++step) {
        const uint32_t slot = shared.slot(member.leader + step);
        const Pack<int, 4> offsets = shared.offsets[slot];
        Pack<T, kVector> values[4];
        each<4>([&](int k) { values[k] = load_channels<kVector>(map, offsets.at[k]); });
        // The point's weight comes last, or an infinite one would turn into NaN.
        shares = shared.corners[slot];
        const W weight = shared.weights[slot];
        each<kVector>([&](int c) {
          W sample = widen(values[0].at[c]) * shares.at[0];
          each<3>([&](int k) { sample = fma(widen(values[k + 1].at[c]), shares.at[k + 1], sample); });
          sums[c] = Points::kOnePerQuery ? sample * weight : fma(sample, weight, sums[c]);
        });
        if (Points::kOnePerQuery) finish(step);
      }
    }
    if (!Points::kOnePerQuery) finish(0);
  }
}

// Gives lane k of a group, for k below 4, the group's sum of dots[k]. The first two exchanges each halve the
// numbers that a lane holds.
template <class W>
__device__ __forceinline__ W sum_for_corner(W (&dots)[4], uint32_t rank, uint32_t lanes) {
  each<2>([&](int k) {
    swap_if(rank & 2, dots[k], dots[k + 2]);
    dots[k] += __shfl_xor_sync(kAllLanes, dots[k + 2], 2);
  });
  swap_if(rank & 1, dots[0], dots[1]);
  W sum = dots[0] + __shfl_xor_sync(kAllLanes, dots[1], 1);
#pragma unroll 1
  for (uint32_t bit = 4; bit < lanes; bit *= 2) sum += __shfl_xor_sync(kAllLanes, sum, bit);
  return sum;
}

// A group has at least four lanes here. The kernel also clears `zeroed` for the kernels that follow it.
template <class T, int kVector, class Points>
__global__ void __launch_bounds__(kDeformableThreads, kDeformableBlocks<T>)
    deformable_backward_points(const __grid_constant__ Points points, const Groups groups,
                               const Zeroed zeroed) {
  using W = Work<T>;
  ROIOPS_SHARED(SamplingShared<W>, shared);
  zeroed.clear();
  points.prepare(shared.levels);
  const Sampled& p = points.p;
  const GroupMember<T, Points> member(points, groups);
  const uint32_t channels = p.channels, row_stride = p.heads * channels;
#pragma unroll 1
  for (uint32_t first = 0; first < member.items; first += member.lanes) {
    const uint32_t item = first + member.rank, steps = lesser(member.items - first, member.lanes);
    const Point<W> point = member.share(points, shared, item);
    __syncwarp();
#pragma unroll 1
    for (uint32_t first_channel = 0; first_channel < channels; first_channel += member.lanes * kVector) {
      const uint32_t channel = first_channel + member.rank * kVector,
                     read = lesser(channel, channels - kVector);
      const T* map = in_register(member.map(p) + read);
      const T* grads = static_cast<const T*>(p.out) + dense_start(p, member.plane, p.queries) + read;
      const auto grad_of = [&](uint32_t item) {
        return load_channels<kVector>(grads, member.has(item) ? int(member.id(item).query * row_stride) : -1);
      };
      Pack<T, kVector> grad;
      if (!Points::kOnePerQuery) grad = grad_of(0);
#pragma unroll 1
      for (uint32_t step = 0; step < steps; ++step) {
        if (Points::kOnePerQuery) grad = grad_of(step);
        const uint32_t slot = shared.slot(member.leader + step);
        const Pack<int, 4> offsets = shared.offsets[slot];
        Pack<T, kVector> values[4];
        each<4>([&](int k) { values[k] = load_channels<kVector>(map, offsets.at[k]); });
        W dots[4] = {};
        if (channel < channels) {
          each<4>([&](int k) {
            each<kVector>([&](int c) { dots[k] = fma(widen(values[k].at[c]), widen(grad.at[c]), dots[k]); });
          });
        }
        const W sum = sum_for_corner(dots, member.rank, member.lanes);
        if (member.rank < 4) {
          W& total = shared.corners[slot].at[member.rank];
          total = first_channel ? total + sum : sum;
        }
      }
    }
    __syncwarp();
    if (member.has(item)) {
      const Pack<W, 4> dots = shared.corners[shared.slot(threadIdx.x)];
      points.template write_grads<T>(shared.levels, member.id(item), point, dots.at);
    }
  }
}

template <class Points>
void sample_forward(const Points& points, Stream stream) {
  with_vector(points.p, [&](auto element, auto vector) {
    const Groups groups = Groups::of<Points>(points.p, points.p.channels / vector);
    launch(deformable_forward<decltype(element), decltype(vector)::value, Points>, groups.grid.blocks,
           groups.threads, stream, points, groups);
  });
}

template <class Points>
void write_point_grads(const Points& points, Zeroed zeroed, Stream stream) {
  with_vector(points.p, [&](auto element, auto vector) {
    const Groups groups = Groups::of<Points>(points.p, greater(points.p.channels / vector, 4));
    launch(deformable_backward_points<decltype(element), decltype(vector)::value, Points>, groups.grid.blocks,
           groups.threads, stream, points, groups, zeroed);
  });
}

}  // namespace roiops::cuda
