// Position-sensitive pooling. No two bins of a RoI read the same channel, so a block has nothing to share
// going forward, and a thread takes each element.
#include "common/pooling/ps_roi.h"
#include "cuda/pooling/pooling_forward.cuh"
#include "cuda/pooling/pooling_gather.cuh"
#include "cuda/pooling/roi_align.cuh"

namespace roiops::cuda {
namespace {

template <class W>
struct PositionSensitive : Upright<W> {
  static constexpr bool kPositionSensitive = true;
};

template <class W>
struct PsRoiAlign : AlignElements<PositionSensitive<W>> {
  struct Visit {
    Pack<W, 4> at;  // if the ratio is 2: the samples down, then those across
    AlignAxes<W> axes;
    int bin_y, bin_x;
  };

  __device__ __forceinline__ Window describe(const Pooling& p, const Roi<W>& roi, Window bin,
                                             Visit& visit) const {
    const AlignAxes<W> axes = align_axes(p, roi, this->sampling);
    const auto at = [](const AlignAxis<W>& axis, Span bins, int index) {
      return settled(axis.position(bins.begin, index), W(axis.size));
    };
    visit.axes = axes, visit.bin_y = bin.y.begin, visit.bin_x = bin.x.begin;
    if (this->sampling.ratio == 2)
      visit.at = {{at(axes.y, bin.y, 0), at(axes.y, bin.y, 1), at(axes.x, bin.x, 0), at(axes.x, bin.x, 1)}};
    return {axes.y.reach(bin.y), axes.x.reach(bin.x)};
  }

  template <class Add>
  __device__ __forceinline__ void for_each_bin(const Pooling&, const Visit& visit, int y, int x,
                                               Add add) const {
    W down, across;
    if (this->sampling.ratio == 2) {
      const Pack<W, 4> samples = visit.at;
      down = (weight_on(W(y), samples.at[0]) + weight_on(W(y), samples.at[1])) / 2;
      across = (weight_on(W(x), samples.at[2]) + weight_on(W(x), samples.at[3])) / 2;
    } else {
      down = visit.axes.y.weight(visit.bin_y, y), across = visit.axes.x.weight(visit.bin_x, x);
    }
    if (down != 0 && across != 0) add(0, down * across);
  }
};

template <class W>
struct PsRoiPool : Linear<PositionSensitive<W>> {
  struct Visit {
    W share;
  };

  __device__ __forceinline__ static Window cells_of(const Pooling& p, const Roi<W>& roi, int y, int x) {
    const PsPoolAxes<W> axes = ps_pool_axes(p, roi);
    return {axes.y.cells({y, y + 1}), axes.x.cells({x, x + 1})};
  }

  __device__ __forceinline__ static W area(Window cells) { return W(cells.y.size()) * W(cells.x.size()); }

  template <class T, class Partial>
  __device__ __forceinline__ bool element(const Pooling& p, const Roi<W>& roi, Element element,
                                          const T* plane, Partial& result) const {
    const Window cells = cells_of(p, roi, element.y, element.x);
    if (cells.empty()) return false;
    const uint32_t width = p.levels[0].width, cell_bytes = cell_bytes_of<T>(p.levels[0]);
    W sum = 0;
#pragma unroll 1
    for (int y = cells.y.begin; y < cells.y.end; ++y) {
#pragma unroll 1
      for (int x = cells.x.begin; x < cells.x.end; x += 4) {
        T values[4] = {};
        each<4>([&](int i) {
          if (x + i < cells.x.end) values[i] = *cell_at(plane, y * width + x + i, cell_bytes);
        });
        each<4>([&](int i) { sum += widen(values[i]); });
      }
    }
    result.value = sum / area(cells);
    return true;
  }

  __device__ __forceinline__ void spread(const Pooling& p, const Roi<W>& roi, Element element, W* plane,
                                         W grad) const {
    const Window cells = cells_of(p, roi, element.y, element.x);
    if (cells.empty()) return;
    const uint32_t width = p.levels[0].width, cell_bytes = cell_bytes_of<W>(p.levels[0]);
    const W part = grad / area(cells);
#pragma unroll 1
    for (int y = cells.y.begin; y < cells.y.end; ++y) {
#pragma unroll 1
      for (int x = cells.x.begin; x < cells.x.end; ++x)
        atomicAdd(cell_at(plane, y * width + x, cell_bytes), part);
    }
  }

  __device__ __forceinline__ Window describe(const Pooling& p, const Roi<W>& roi, Window bin,
                                             Visit& visit) const {
    const Window cells = cells_of(p, roi, bin.y.begin, bin.x.begin);
    visit.share = 1 / greater(area(cells), W(1));
    return cells;
  }

  template <class Add>
  __device__ __forceinline__ void for_each_bin(const Pooling&, const Visit& visit, int, int, Add add) const {
    add(0, visit.share);
  }
};

// A few RoIs leave nearly all of the gradient at 0, so it is filled, and only their bins gather. A block
// takes one bin for a slab of channels, and a warp the cells that it reaches in one RoI. The first RoI to
// reach a cell adds up all that do.
constexpr int kFewRois = kWarp, kFewWarps = 4;

template <class Op>
struct FewShared {
  GatherVisit<Op> visits[kFewRois];
  int images[kFewRois];
};

template <class T, class Op>
__global__ void __launch_bounds__(kFewWarps* kWarp, 1)
    pooling_backward_few(const __grid_constant__ Pooling p, const Op op, const Divisor groups,
                         const Divisor columns, const Divisor rows) {
  ROIOPS_SHARED(FewShared<Op>, shared);
  const int lane = threadIdx.x % kWarp;
  uint32_t block = blockIdx.x;
  const int own = groups.take(block) * kFewWarps + threadIdx.x / kWarp;
  const int bin_x = columns.take(block), bin_y = rows.take(block), channel = block * kGatherSlab<Op>;
  const Element element{lane, channel, bin_y, bin_x};
  if (threadIdx.x < p.roi_count) {
    const auto roi = checked_roi<Op>(p, lane);
    GatherVisit<Op>& visit = shared.visits[lane];
    visit.cells =
        roi.usable() ? op.describe(p, roi, {{bin_y, bin_y + 1}, {bin_x, bin_x + 1}}, visit.own) : Window{};
    visit.first = static_cast<const T*>(p.pooled) + element.offset(p);
    shared.images[lane] = roi.image;
  }
  __syncthreads();
  if (own >= p.roi_count) return;

  const Window cells = shared.visits[own].cells;
  const int image = shared.images[own];
  const uint32_t near = __ballot_sync(kAllLanes, lane < p.roi_count && shared.images[lane] == image &&
                                                     !shared.visits[lane].cells.within(cells).empty());
  const Level& level = p.levels[0];
  const Span channels{channel, lesser(channel + kGatherSlab<Op>, p.channels)};
#pragma unroll 1
  for (int y = cells.y.begin + lane / kWarpColumns; y < cells.y.end; y += kWarpRows) {
#pragma unroll 1
    for (int x = cells.x.begin + lane % kWarpColumns; x < cells.x.end; x += kWarpColumns) {
      Work<T> sums[kGatherSlab<Op>] = {};
      bool first = true;
#pragma unroll 1
      for (uint32_t rest = near; rest && first; rest &= rest - 1) {
        const int index = __ffs(rest) - 1;
        first = index >= own || !meets(shared.visits[index].cells, y, x, 1, 1);
        if (index >= own) gather<T>(p, op, shared.visits[index], y, x, channels, sums);
      }
      if (!first) continue;
      write_cell(
          plane_of<T>(level, image, element.source<Op>(p)) + y * level.row_stride + x * level.column_stride,
          level.channel_stride * p.bins_y * p.bins_x, channels.size(), sums);
    }
  }
}

template <class T, class Op>
void backward(const Pooling& p, Op op, const Queue& queue) {
  // Atomics on 16-bit gradients need sums of twice the size, and a pass to round them.
  const bool few = p.roi_count <= kFewRois;
  const bool pays = few ? sizeof(T) == 2 || p.roi_count >= 8 : sizeof(T) == 2 && p.channels >= 8;
  if (!few || !(queue.ordered || in_blocks(pays))) return linear_backward<T>(p, op, pays, queue);
  const int64_t bins = p.bins_y * p.bins_x, groups = ceil_div<int64_t>(p.roi_count, kFewWarps);
  check(cudaMemsetAsync(p.levels[0].data, 0, elements_in(p, p.levels[0]) * bins * sizeof(T),
                        static_cast<cudaStream_t>(queue.stream)));
  launch(pooling_backward_few<T, Op>, groups * bins * ceil_div(p.channels, kGatherSlab<Op>),
         kFewWarps * kWarp, queue.stream, p, op, Divisor::of(groups), Divisor::of(p.bins_x),
         Divisor::of(p.bins_y));
}

}  // namespace

void ps_roi_align_forward(const Pooling& p, int ratio, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    forward_by_elements<T>(p, PsRoiAlign<Work<T>>{{{}, ps_sampling(ratio)}}, queue.stream);
  });
}

void ps_roi_align_backward(const Pooling& p, int ratio, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    backward<T>(p, PsRoiAlign<Work<T>>{{{}, ps_sampling(ratio)}}, queue);
  });
}

void ps_roi_pool_forward(const Pooling& p, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    forward_by_elements<T>(p, PsRoiPool<Work<T>>{}, queue.stream);
  });
}

void ps_roi_pool_backward(const Pooling& p, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    backward<T>(p, PsRoiPool<Work<T>>{}, queue);
  });
}

}  // namespace roiops::cuda
