// The two kernels that read the maps at each point: the forward pass, and the gradients of the points.
//
// A group of a few lanes spans the channels, and a block's groups take neighbouring queries of one head,
// whose cells meet in the L1 cache. A group's items are the points of its query or, where a query has only
// one, a run of queries. Each lane works out the corners of one item, and then the group goes through those
// items together. They pass by shuffles, because shared memory would come out of the L1 cache.
#pragma once

#include "cuda/deformable/deformable.cuh"
#include "cuda/scratch.cuh"

namespace roiops::cuda {

// A run goes through the channels one cache line at a time, so that more of its cells fit in the cache.
constexpr int kRunMaxLanes = 8;

struct Groups {
  PlaneGrid grid;
  int threads, lane_bits, run;  // `run` is the number of queries of a group

  // A small call gets shorter runs and then smaller blocks, so that it still reaches every SM.
  template <class Points>
  static Groups of(const Sampled& p, int lanes) {
    const int64_t wanted = tuning::kSamplingBlocksPerSm * device_attribute(cudaDevAttrMultiProcessorCount);
    const int bits = lane_bits_for(Points::kOnePerQuery ? lesser(lanes, kRunMaxLanes) : lanes);
    for (int threads = kDeformableThreads, run = Points::kOnePerQuery ? 1 << bits : 1;;) {
      const PlaneGrid grid = PlaneGrid::of(p, p.queries, (threads >> bits) * run);
      if (grid.blocks >= wanted || threads == 2 * kWarp) return {grid, threads, bits, run};
      (run > 1 ? run : threads) /= 2;
    }
  }
};

// A thread's place in its group, and the group's work.
template <class T, class Points>
struct GroupMember {
  using W = Work<T>;

  Plane plane;
  uint32_t lanes, rank, leader, query, query_step, items, queries;

  __device__ __forceinline__ GroupMember(const Points& points, const Groups& groups) {
    uint32_t block;
    plane = groups.grid.plane(block);
    lanes = 1 << groups.lane_bits, rank = threadIdx.x & (lanes - 1), leader = threadIdx.x - rank;
    query_step = blockDim.x >> groups.lane_bits;
    query = block * query_step * groups.run + (threadIdx.x >> groups.lane_bits);
    items = Points::kOnePerQuery ? groups.run : points.per_query();
    queries = static_cast<uint32_t>(points.p.queries);
  }

  __device__ __forceinline__ PointId id(uint32_t item) const {
    return Points::kOnePerQuery ? PointId{plane, query + item * query_step, 0} : PointId{plane, query, item};
  }
  __device__ __forceinline__ bool has(uint32_t item) const {
    return item < items && id(item).query < queries;
  }

  __device__ __forceinline__ const T* map(const Sampled& p) const {
    return static_cast<const T*>(p.value) + plane.image * p.image_stride + plane.head * p.head_stride;
  }

  __device__ __forceinline__ Point<W> read(const Points& points, const LevelTable& levels,
                                           uint32_t item) const {
    return has(item) ? points.template read<T>(levels, id(item)) : Point<W>{};
  }

  // Gives what the group's lane `step` holds. The whole warp must call it.
  template <class Value>
  __device__ __forceinline__ Value from(uint32_t step, Value value) const {
    return __shfl_sync(kAllLanes, value, leader + step);
  }

  // Loads the corners of that lane's point. The offset of a corner that is off the map may wrap around.
  template <int kVector>
  __device__ __forceinline__ void load_corners(Pack<T, kVector> (&values)[4], const Sampled& p, const T* map,
                                               uint32_t step, const Point<W>& point) const {
    const uint32_t stride = static_cast<uint32_t>(p.cell_stride);
    const uint32_t top = from(step, point.cell * stride),
                   packed = from(step, point.width << 4 | point.on_map);
    const uint32_t bottom = top + (packed >> 4) * stride;
    each<4>([&](int k) {
      values[k] = load_channels<kVector>(map, (k & 2 ? bottom : top) + k % 2 * stride, packed & 1 << k);
    });
  }
};

template <class T, int kVector, class Points>
__global__ void __launch_bounds__(kDeformableThreads, kDeformableBlocks<T>)
    deformable_forward(const __grid_constant__ Points points, const Groups groups) {
  using W = Work<T>;
  ROIOPS_SHARED(LevelTable, levels);
  points.prepare(levels);
  const Sampled& p = points.p;
  const GroupMember<T, Points> member(points, groups);
  const uint32_t channels = p.channels, row_stride = p.heads * channels;
  Point<W> point;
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
      if (first_channel == 0 || member.items > member.lanes)
        point = member.read(points, levels, first + member.rank);
      const uint32_t steps = lesser(member.items - first, member.lanes);
#pragma unroll 1
      for (uint32_t step = 0; step < steps; ++step) {
        Pack<T, kVector> values[4];
        member.load_corners(values, p, map, step, point);
        const Bilinear<W> between{member.from(step, point.between.right),
                                  member.from(step, point.between.down)};
        const W weight = member.from(step, point.weight);
        // The point's weight comes last, or an infinite one would turn into NaN.
        each<kVector>([&](int c) {
          W sample = widen(values[0].at[c]) * between.weight(0);
          each<3>([&](int k) { sample = fma(widen(values[k + 1].at[c]), between.weight(k + 1), sample); });
          sums[c] = Points::kOnePerQuery ? sample * weight : fma(sample, weight, sums[c]);
        });
        if (Points::kOnePerQuery) finish(step);
      }
    }
    if (!Points::kOnePerQuery) finish(0);
  }
}

template <class W>
struct DotsShared {
  Pack<W, 4> of_thread[kDeformableThreads];  // for the corners of the thread's point
  LevelTable levels;
};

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
  ROIOPS_SHARED(DotsShared<W>, shared);
  zeroed.clear();
  points.prepare(shared.levels);
  const Sampled& p = points.p;
  const GroupMember<T, Points> member(points, groups);
  const uint32_t channels = p.channels, row_stride = p.heads * channels;
#pragma unroll 1
  for (uint32_t first = 0; first < member.items; first += member.lanes) {
    const uint32_t item = first + member.rank, steps = lesser(member.items - first, member.lanes);
    const Point<W> point = member.read(points, shared.levels, item);
    __syncwarp();
#pragma unroll 1
    for (uint32_t first_channel = 0; first_channel < channels; first_channel += member.lanes * kVector) {
      const uint32_t channel = first_channel + member.rank * kVector,
                     read = lesser(channel, channels - kVector);
      const T* map = in_register(member.map(p) + read);
      const T* grads = static_cast<const T*>(p.out) + dense_start(p, member.plane, p.queries) + read;
      const auto grad_of = [&](uint32_t item) {
        return load_channels<kVector>(grads, member.id(item).query * row_stride, member.has(item));
      };
      Pack<T, kVector> grad;
      if (!Points::kOnePerQuery) grad = grad_of(0);
#pragma unroll 1
      for (uint32_t step = 0; step < steps; ++step) {
        if (Points::kOnePerQuery) grad = grad_of(step);
        Pack<T, kVector> values[4];
        member.load_corners(values, p, map, step, point);
        W dots[4] = {};
        if (channel < channels) {
          each<4>([&](int k) {
            each<kVector>([&](int c) { dots[k] = fma(widen(values[k].at[c]), widen(grad.at[c]), dots[k]); });
          });
        }
        const W sum = sum_for_corner(dots, member.rank, member.lanes);
        if (member.rank < 4) {
          W& total = shared.of_thread[member.leader + step].at[member.rank];
          total = first_channel ? total + sum : sum;
        }
      }
    }
    __syncwarp();
    if (member.has(item)) {
      const Pack<W, 4> dots = shared.of_thread[threadIdx.x];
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
