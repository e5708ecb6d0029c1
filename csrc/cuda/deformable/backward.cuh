// The backward pass of both ops, and the passes over the points that sort them into bins (see bins.cuh). Each
// pass works out a point's bin again. They must agree, or a bin would overflow, so the build must not fuse
// multiplications and additions.
#pragma once

#include "cuda/deformable/bins.cuh"
#include "cuda/deformable/sampling.cuh"

namespace roiops::cuda {

// Only a deterministic call lists the points' numbers, to rank them.
enum class SortPass { kCount, kList, kFill };

__device__ __forceinline__ uint32_t count_below(uint32_t limit, const uint32_t* numbers, uint32_t count) {
  using Four = Pack<uint32_t, 4>;
  uint32_t below = 0;
#pragma unroll 1
  for (; count && reinterpret_cast<uintptr_t>(numbers) % sizeof(Four); --count) below += *numbers++ < limit;
#pragma unroll 4
  for (; count >= 4; count -= 4, numbers += 4) {
    const Four four = *reinterpret_cast<const Four*>(numbers);
    each<4>([&](int k) { below += four.at[k] < limit; });
  }
#pragma unroll 1
  for (; count; --count) below += *numbers++ < limit;
  return below;
}

// A thread takes each point.
template <class T, class Points>
__global__ void __launch_bounds__(kDeformableThreads, kDeformableBlocks<T>)
    deformable_backward_sort(const __grid_constant__ Points points, const Bins bins, const PlaneGrid grid,
                             const SortPass pass) {
  using W = Work<T>;
  ROIOPS_SHARED(LevelTable, levels);
  points.prepare(levels);
  uint32_t block;
  const Plane plane = grid.plane(block);
  const uint32_t number = block * kDeformableThreads + threadIdx.x;
  if (number >= bins.points) return;
  PointId id{plane, number, 0};
  id.point = bins.per_query.divmod(id.query);
  const Point<W> point = points.template read<T>(levels, id);
  if (!point.on_map) return;
  uint32_t* start = bins.start_for(id, point);
  if (pass == SortPass::kCount) {
    bins.arrival(id) = atomicAdd(start, 1u);
    return;
  }
  const int64_t first = bins.first_of(plane.index);
  uint32_t place = *start;
  if (pass == SortPass::kFill && bins.numbers) {
    place += count_below(number, bins.numbers + first + place, start[bins.cells] - place);
  } else {
    place += bins.arrival(id);
  }
  if (pass == SortPass::kList) {
    bins.numbers[first + place] = number;
    return;
  }
  static_cast<BinnedPoint<W>*>(bins.sorted)[first + place] = {
      number, AxisShares<W>::of(point.between.down, point.reads_row(0), point.reads_row(1)),
      AxisShares<W>::of(point.between.right, point.reads_column(0), point.reads_column(1)), point.weight};
}

template <class Points>
void sample_backward(const Points& points, bool of_points, GradValueForm form, const Queue& queue) {
  const Sampled& p = points.p;
  const Bins bins = p.grad_value ? allocate_bins(p, points.per_query(), queue) : Bins{};
  if (of_points) write_point_grads(points, bins, queue);
  if (!p.grad_value) return;
  const PlaneGrid grid = PlaneGrid::of(p, bins.points, kDeformableThreads);
  const auto sort = [&](SortPass pass) {
    with_element_type(p.dtype, [&](auto element) {
      launch(deformable_backward_sort<decltype(element), Points>, grid.blocks, kDeformableThreads, queue,
             points, bins, grid, pass);
    });
  };
  if (!of_points) sort(SortPass::kCount);
  place_bins(p, bins, queue);
  if (queue.ordered) sort(SortPass::kList);
  sort(SortPass::kFill);
  sum_bins(p, points.levels(), bins, form, queue);
}

}  // namespace roiops::cuda
