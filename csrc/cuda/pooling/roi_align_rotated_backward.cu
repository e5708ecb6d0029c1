// The gradient of rotated RoIAlign, for the kernel of pooling_gather.cuh. A cell, once rotated into the box's
// frame, is near only a few bins. Its weight in each comes from the forward pass's own sample positions.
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

  // Gives the place of a cell from its offset to the centre of the box.
  __device__ __forceinline__ W place(W y, W x) const { return fma(y, per_y, fma(x, per_x, centre)); }

  __device__ __forceinline__ Span samples_near(W place, int bin, int samples) const {
    return around(fma(place - W(bin) + W(0.5), W(samples), W(-0.5)), sample_reach, samples);
  }
};

template <class W>
struct RotatedGather : RotatedElements<W> {
  struct RoiTilePair {
    Finder<W> down, across;
    alignas(16) RotatedGrid<W> grid;
  };

  __device__ __forceinline__ Window describe(const Pooling& p, const RotatedRoi<W>& roi, Window bins,
                                             RoiTilePair& pair) const {
    const RotatedGrid<W> grid = rotated_grid(p, roi, this->ratio);
    const W sin = grid.rotation.sin, cos = grid.rotation.cos, rounding = sizeof(W) == 8 ? 2e-15 : 1e-6;
    const W radius = (fabs(sin) + fabs(cos)) * W(1.001) + fabs(roi.x) * rounding + fabs(roi.y) * rounding +
                     fabs(roi.width) * rounding + fabs(roi.height) * rounding;
    pair.grid = grid;
    pair.down = Finder<W>::of(grid.v, this->ratio <= 0, cos, sin, radius);
    pair.across = Finder<W>::of(grid.u, this->ratio <= 0, -sin, cos, radius);
    return grid.reach(bins);
  }

  template <class Add>
  __device__ __forceinline__ void for_each_bin(const Pooling& p, const RoiTilePair& pair, int y, int x,
                                               Add add) const {
    const RotatedGrid<W>& grid = pair.grid;
    const auto place = [&](const Finder<W>& finder) { return finder.place(W(y) - grid.y, W(x) - grid.x); };
    const Span bins_y = around(place(pair.down), pair.down.bin_reach, p.bins_y);
    const Span bins_x = around(place(pair.across), pair.across.bin_reach, p.bins_x);
    if (bins_x.empty()) return;
    // One loop, so that a warp goes round only as often as its busiest lane.
#pragma unroll 1
    for (int bin_y = bins_y.begin, bin_x = bins_x.begin; bin_y < bins_y.end;) {
      W sum = 0;
      const auto add_sample = [&](int row, int column) {
        const W at_v = grid.v.position(bin_y, row), at_u = grid.u.position(bin_x, column);
        sum = fma(weight_on(W(y), clamp_sample(grid.y_of(at_v, at_u), W(grid.height))),
                  weight_on(W(x), clamp_sample(grid.x_of(at_v, at_u), W(grid.width))), sum);
      };
      if (this->ratio == 2) {
        each<4>([&](int i) { add_sample(i / 2, i % 2); });
      } else {
        const Span rows = pair.down.samples_near(place(pair.down), bin_y, grid.v.samples);
        const Span columns = pair.across.samples_near(place(pair.across), bin_x, grid.u.samples);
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

}  // namespace

void roi_align_rotated_backward(const Pooling& p, int ratio, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    linear_backward<T>(p, RotatedGather<Work<T>>{{{}, ratio}},
                       tiles_are_faster<T>(p, tuning::kRoiAlignRotatedTiles), queue);
  });
}

}  // namespace roiops::cuda
