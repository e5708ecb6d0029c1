// The gradient of rotated RoIAlign, on the gathering frame. A cell turned into the box's frame is near only a
// few bins, and its weight in each comes from the forward pass's own sample positions.
#include "cuda/pooling/pooling_gather.cuh"
#include "cuda/pooling/roi_align.cuh"
#include "cuda/pooling/roi_align_rotated.cuh"

namespace roiops::cuda {
namespace {

// The whole numbers below `count` that lie within `reach` of `middle`.
template <class W>
__device__ __forceinline__ Span around(W middle, W reach, int count) {
  const auto whole = [](W at) { return static_cast<int>(clamp(at, W(0), W(1 << 30))); };
  return {whole(ceil(middle - reach)), lesser(whole(middle + reach + 1), count)};
}

// Finds the bins and samples along u or v that may touch a cell. Places are in bins, whose centres are at
// whole numbers.
template <class W>
struct alignas(16) Finder {
  W per_y, per_x, centre;
  W bin_reach, sample_reach;

  // A sample touches cells up to `radius` from it along the axis.
  __device__ __forceinline__ static Finder of(const RotatedAxis<W>& axis, bool adaptive, W down, W across,
                                              W radius) {
    if (!(fabs(axis.bin_size) > W(1e-6))) return {0, 0, 0, INFINITY, INFINITY};
    const W scale = 1 / axis.bin_size, reach = radius * fabs(scale), samples = reach * W(axis.samples);
    // In a box so huge that rounding moves samples by several cells, they weigh too little to look for.
    return {down * scale, across * scale, -axis.start * scale - W(0.5),
            reach + W(0.5) - W(0.5) * fabs(axis.spacing * scale),
            adaptive && !axis.takes_all() ? lesser(samples, W(6)) : samples};
  }

  // Of a cell, given from the centre of the box.
  __device__ __forceinline__ W place(W y, W x) const { return fma(y, per_y, fma(x, per_x, centre)); }

  __device__ __forceinline__ Span samples_near(W place, int bin, int samples) const {
    return around(fma(place - W(bin) + W(0.5), W(samples), W(-0.5)), sample_reach, samples);
  }
};

template <class W>
struct RotatedGather : RotatedElements<W> {
  struct Visit {
    Finder<W> down, across;
    alignas(16) RotatedGrid<W> grid;
  };

  __device__ __forceinline__ Window describe(const Pooling& p, const RotatedRoi<W>& roi, Window bins,
                                             Visit& visit) const {
    const RotatedGrid<W> grid = rotated_grid(p, roi, this->ratio);
    const W sin = grid.turn.sin, cos = grid.turn.cos, rounding = sizeof(W) == 8 ? 2e-15 : 1e-6;
    const W radius = (fabs(sin) + fabs(cos)) * W(1.001) + fabs(roi.x) * rounding + fabs(roi.y) * rounding +
                     fabs(roi.width) * rounding + fabs(roi.height) * rounding;
    visit.grid = grid;
    visit.down = Finder<W>::of(grid.v, this->ratio <= 0, cos, sin, radius);
    visit.across = Finder<W>::of(grid.u, this->ratio <= 0, -sin, cos, radius);
    return grid.reach(bins);
  }

  template <class Add>
  __device__ __forceinline__ void for_each_bin(const Pooling& p, const Visit& visit, int y, int x,
                                               Add add) const {
    const RotatedGrid<W>& grid = visit.grid;
    const auto place = [&](const Finder<W>& finder) { return finder.place(W(y) - grid.y, W(x) - grid.x); };
    const Span bins_y = around(place(visit.down), visit.down.bin_reach, p.bins_y);
    const Span bins_x = around(place(visit.across), visit.across.bin_reach, p.bins_x);
    if (bins_x.empty()) return;
    // One loop, so that a warp goes round only as often as its busiest lane.
#pragma unroll 1
    for (int bin_y = bins_y.begin, bin_x = bins_x.begin; bin_y < bins_y.end;) {
      W sum = 0;
      const auto add_sample = [&](int row, int column) {
        const W at_v = grid.v.position(bin_y, row), at_u = grid.u.position(bin_x, column);
        sum = fma(weight_on(W(y), settled(grid.y_of(at_v, at_u), W(grid.height))),
                  weight_on(W(x), settled(grid.x_of(at_v, at_u), W(grid.width))), sum);
      };
      if (this->ratio == 2) {
        each<4>([&](int i) { add_sample(i / 2, i % 2); });
      } else {
        const Span rows = visit.down.samples_near(place(visit.down), bin_y, grid.v.samples);
        const Span columns = visit.across.samples_near(place(visit.across), bin_x, grid.u.samples);
#pragma unroll 1
        for (int row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
          for (int column = columns.begin; column < columns.end; ++column) add_sample(row, column);
        }
      }
      if (const W weight = sum * grid.share; weight != 0) add(bin_y * p.bins_x + bin_x, weight);
      if (++bin_x == bins_x.end) bin_x = bins_x.begin, ++bin_y;
    }
  }
};

// Weights take as long for one channel as for a slab. Atomics on 16-bit gradients need sums of twice the
// size, and a pass to round them.
template <class T>
bool gathering_pays(const Pooling& p) {
  if (sizeof(T) == 2 && crowding(p) < 1) return p.channels >= 4;
  return p.channels >= 8 && p.bins_y * p.bins_x >= 4 && crowding(p) >= 0.01;
}

}  // namespace

void roi_align_rotated_backward(const Pooling& p, int ratio, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    linear_backward<T>(p, RotatedGather<Work<T>>{{{}, ratio}}, gathering_pays<T>(p), queue);
  });
}

}  // namespace roiops::cuda
