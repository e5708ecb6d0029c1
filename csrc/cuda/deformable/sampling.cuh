// The two kernels that read the maps at each point: the forward pass, and the gradients of the points.
//
// A group of a few lanes spans the channels, and a block's groups take neighbouring queries of one head,
// whose cells meet in the L1 cache. A group's items are the points of its query or, where a query has only
// one, a run of queries. Each lane works out the corners of one item, and then the group goes through those
// items together. They pass by shuffles, because shared memory would come out of the L1 cache.
#pragma once

#include "cuda/deformable/bins.cuh"

namespace roiops::cuda {

// A run goes through the channels one cache line at a time, so that more of its cells fit in the cache.
constexpr int kRunMaxLanes = 8;

struct Groups {
  PlaneGrid grid;
  int threads, lane_bits;
  int query_bits;  // a query has 2^query_bits lanes. If that is several groups, they divide its points.
  int items;       // of a group

  // A small call gives a group fewer items, and then a block fewer groups, so that it still fills the GPU.
  template <class Points>
  static Groups of(const Points& points, int lanes) {
    constexpr bool kRuns = Points::kOnePerQuery;
    const int64_t sms = device_attribute(cudaDevAttrMultiProcessorCount);
    const int bits = lane_bits_for(kRuns ? lesser(lanes, kRunMaxLanes) : lanes);
    for (Groups g{{}, kDeformableThreads, bits, bits, kRuns ? 1 << bits : points.per_query()};;) {
      g.grid = PlaneGrid::of(points.p, points.p.queries, (g.threads >> g.query_bits) * (kRuns ? g.items : 1));
      if (g.grid.blocks >= tuning::kSamplingBlocksPerSm * sms) return g;
      if (g.items > 1 && (kRuns || 1 << g.query_bits < kWarp)) {
        g.items = ceil_div(g.items, 2), g.query_bits += !kRuns;
      } else if (g.grid.blocks < sms && g.threads > 2 * kWarp) {
        g.threads /= 2;
      } else {
        return g;
      }
    }
  }
};

// A point's corners, as offsets into a map whose cells are `stride` apart, in the two words that a group
// passes around. The offset of a corner that is off the map may wrap.
struct Corners {
  uint32_t first, width_and_mask;

  template <class W>
  __device__ __forceinline__ static Corners of(const Point<W>& point, uint32_t stride) {
    return {in_register(point.cell * stride), in_register(point.width << 4 | point.on_map)};
  }
  __device__ __forceinline__ bool on_map(int corner) const { return width_and_mask & 1 << corner; }
  __device__ __forceinline__ uint32_t offset(int corner, uint32_t stride) const {
    return first + corner / 2 * (width_and_mask >> 4) * stride + corner % 2 * stride;
  }

  template <class T, int kVector>
  __device__ __forceinline__ void load(Pack<T, kVector> (&values)[4], const T* map, uint32_t stride) const {
    each<4>([&](int k) { values[k] = load_channels<kVector>(map, offset(k, stride), on_map(k)); });
  }
};

// A thread's place in its group, and the group's work.
template <class T, class Points>
struct GroupMember {
  using W = Work<T>;

  const Points& points;
  Plane plane;
  uint32_t lanes, rank, leader, items, first_query, query_step, first_point;

  __device__ __forceinline__ GroupMember(const Points& points, const Groups& groups) : points(points) {
    uint32_t block;
    plane = groups.grid.plane(block);
    lanes = 1 << groups.lane_bits, items = groups.items, query_step = blockDim.x >> groups.query_bits;
    rank = in_register(threadIdx.x & (lanes - 1)), leader = in_register(threadIdx.x - rank);
    first_query =
        block * query_step * (Points::kOnePerQuery ? items : 1) + (threadIdx.x >> groups.query_bits);
    first_point = ((threadIdx.x & ((1 << groups.query_bits) - 1)) >> groups.lane_bits) * items;
  }

  __device__ __forceinline__ PointId id(uint32_t item) const {
    if (Points::kOnePerQuery) return {plane, first_query + item * query_step, 0};
    return {plane, first_query, first_point + item};
  }
  __device__ __forceinline__ bool has(uint32_t item) const {
    return item < items && id(item).query < uint32_t(points.p.queries) &&
           id(item).point < uint32_t(points.per_query());
  }
  __device__ __forceinline__ Point<W> read(const LevelTable& levels, uint32_t item) const {
    return has(item) ? points.template read<T>(levels, id(item)) : Point<W>{};
  }

  __device__ __forceinline__ const T* map(uint32_t channel) const {
    const Sampled& p = points.p;
    return in_register(static_cast<const T*>(p.value) + plane.image * p.image_stride +
                       plane.head * p.head_stride + channel);
  }
  __device__ __forceinline__ T* out(uint32_t channel) const {
    return in_register(static_cast<T*>(points.p.out) + dense_start(points.p, plane, points.p.queries) +
                       channel);
  }
  // The offset from out() of an item's query.
  __device__ __forceinline__ uint32_t row(uint32_t item) const {
    return id(item).query * (points.p.heads * points.p.channels);
  }

  // These give what the group's lane `step` holds. The whole warp must call them.
  template <class Number>
  __device__ __forceinline__ Number from(uint32_t step, Number number) const {
    return __shfl_sync(kAllLanes, number, leader + step);
  }
  __device__ __forceinline__ Corners from(uint32_t step, Corners corners) const {
    return {from(step, corners.first), from(step, corners.width_and_mask)};
  }
  __device__ __forceinline__ Bilinear<W> from(uint32_t step, Bilinear<W> between) const {
    return {from(step, between.right), from(step, between.down)};
  }
};

template <class T, int kVector, class Points>
__global__ void __launch_bounds__(kDeformableThreads, kDeformableBlocks<T>)
    deformable_forward(const __grid_constant__ Points points, const Groups groups) {
  using W = Work<T>;
  ROIOPS_SHARED(LevelTable, levels);
  points.prepare(levels);
  const GroupMember<T, Points> member(points, groups);
  const uint32_t channels = points.p.channels, stride = static_cast<uint32_t>(points.p.cell_stride);
  Point<W> point;
#pragma unroll 1
  for (uint32_t first_channel = 0; first_channel < channels; first_channel += member.lanes * kVector) {
    const uint32_t channel = first_channel + member.rank * kVector;
    const T* map = member.map(lesser(channel, channels - kVector));
    T* out = member.out(lesser(channel, channels - kVector));
    W sums[kVector] = {};
    const auto finish = [&](uint32_t item) {
      if (channel < channels && member.has(item))
        store_channels(cell_at(out, member.row(item), sizeof(T)), sums);
    };
#pragma unroll 1
    for (uint32_t first = 0; first < member.items; first += member.lanes) {
      if (first_channel == 0 || member.items > member.lanes) point = member.read(levels, first + member.rank);
      const Corners corners = Corners::of(point, stride);
      const uint32_t steps = lesser(member.items - first, member.lanes);
#pragma unroll 1
      for (uint32_t step = 0; step < steps; ++step) {
        Pack<T, kVector> values[4];
        member.from(step, corners).load(values, map, stride);
        const Bilinear<W> between = member.from(step, point.between);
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
    if (Points::kOnePerQuery) continue;
    sum_across(sums, member.lanes, 1 << groups.query_bits);
    if (member.first_point == 0) finish(0);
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
  W sum[1] = {dots[0] + __shfl_xor_sync(kAllLanes, dots[1], 1)};
  sum_across(sum, 4, lanes);
  return sum[0];
}

// A group has at least four lanes here. If there are bins, the kernel also counts the points in them.
template <class T, int kVector, class Points>
__global__ void __launch_bounds__(kDeformableThreads, kDeformableBlocks<T>)
    deformable_backward_points(const __grid_constant__ Points points, const Groups groups, const Bins bins) {
  using W = Work<T>;
  ROIOPS_SHARED(DotsShared<W>, shared);

  points.prepare(shared.levels);
  const GroupMember<T, Points> member(points, groups);
  const uint32_t channels = points.p.channels, stride = static_cast<uint32_t>(points.p.cell_stride);
#pragma unroll 1
  for (uint32_t first = 0; first < member.items; first += member.lanes) {
    const uint32_t item = first + member.rank,
                   steps = in_register(lesser(member.items - first, member.lanes));
    const Point<W> point = member.read(shared.levels, item);
    const Corners corners = Corners::of(point, stride);
    const bool binned = bins.starts && point.on_map;
    const uint32_t arrival = binned ? atomicAdd(bins.start_for(member.id(item), point), 1u) : 0;
    __syncwarp();
#pragma unroll 1
    for (uint32_t first_channel = 0; first_channel < channels; first_channel += member.lanes * kVector) {
      const uint32_t channel = first_channel + member.rank * kVector;
      const uint32_t kept = in_register(channel < channels ? ~0u : 0u);  // a spare lane loads only zeros
      const T *map = member.map(channel & kept), *grads = member.out(channel & kept);
      const auto grad_of = [&](uint32_t item) {
        return load_channels<kVector>(grads, member.row(item), kept && member.has(item));
      };
      Pack<T, kVector> grad{};
      if (!Points::kOnePerQuery) grad = grad_of(0);
#pragma unroll 1
      for (uint32_t step = 0; step < steps; ++step) {
        if (Points::kOnePerQuery) grad = grad_of(step);
        Corners wanted = member.from(step, corners);
        wanted.width_and_mask &= kept;
        Pack<T, kVector> values[4];
        wanted.load(values, map, stride);
        W dots[4] = {};
        each<4>([&](int k) {
          each<kVector>([&](int c) { dots[k] = fma(widen(values[k].at[c]), widen(grad.at[c]), dots[k]); });
        });
        const W sum = sum_for_corner(dots, member.rank, member.lanes);
        if (member.rank < 4) {
          W& total = shared.of_thread[member.leader + step].at[member.rank];
          total = first_channel ? total + sum : sum;
        }
      }
    }
    __syncwarp();
    if (binned) bins.arrival(member.id(item)) = arrival;
    if (member.has(item)) {
      const Pack<W, 4> dots = shared.of_thread[threadIdx.x];
      points.template write_grads<T>(shared.levels, member.id(item), point, dots.at);
    }
  }
}

template <class Points>
void sample_forward(const Points& points, Stream stream) {
  with_vector(points.p, [&](auto element, auto vector) {
    const Groups groups = Groups::of(points, points.p.channels / vector);
    launch(deformable_forward<decltype(element), decltype(vector)::value, Points>, groups.grid.blocks,
           groups.threads, stream, points, groups);
  });
}

template <class Points>
void write_point_grads(const Points& points, const Bins& bins, Stream stream) {
  with_vector(points.p, [&](auto element, auto vector) {
    const Groups groups = Groups::of(points, greater(points.p.channels / vector, 4));
    launch(deformable_backward_points<decltype(element), decltype(vector)::value, Points>, groups.grid.blocks,
           groups.threads, stream, points, groups, bins);
  });
}

}  // namespace roiops::cuda
