// The gradient of rotated RoIAlign, on the gathering frame. A cell turned into the box's frame is near only a
// few bins, and its weight in each comes from the forward pass's own sample positions.
#include "cuda/pooling_gather.cuh"
#include "cuda/roi_align.cuh"
#include "cuda/roi_align_rotated.cuh"

namespace roiops::cuda {
namespace {

// Finds the bins along u or v that may read a cell.
template <class W>
struct alignas(16) BinFinder {
  W per_y, per_x;  // bins for each cell from the box's centre
  W low, high;     // the first and last for a cell at the centre, before rounding inwards

  // A sample touches cells up to `radius` from it along the axis.
  __device__ __forceinline__ static BinFinder of(const RotatedAxis<W>& axis, W down, W across, W radius) {
    if (!(fabs(axis.bin_size) > W(1e-6))) return {0, 0, 0, INFINITY};
    const W scale = 1 / axis.bin_size, middle = -axis.start * scale - W(0.5);
    const W reach = radius * fabs(scale) + W(0.5) - W(0.5) * fabs(axis.spacing * scale);
    return {down * scale, across * scale, middle - reach, middle + reach};
  }

  __device__ __forceinline__ Span near(W y, W x, int bins) const {
    const W at = fma(y, per_y, x * per_x);
    return {static_cast<int>(ceil(clamp(at + low, W(0), W(bins)))),
            static_cast<int>(clamp(at + high + 1, W(0), W(bins)))};
  }
};

template <class W>
struct RotatedGather : RotatedElements<W> {
  struct Visit {
    BinFinder<W> down, across;
    alignas(16) RotatedGrid<W> grid;
  };

  __device__ __forceinline__ Window describe(const Pooling& p, const RotatedRoi<W>& roi, Window bins,
                                             Visit& visit) const {
    const RotatedGrid<W> grid = rotated_grid(p, roi, this->ratio);
    const W sin = grid.turn.sin, cos = grid.turn.cos, rounding = sizeof(W) == 8 ? 2e-15 : 1e-6;
    const W radius = (fabs(sin) + fabs(cos)) * W(1.001) + fabs(roi.x) * rounding + fabs(roi.y) * rounding +
                     fabs(roi.width) * rounding + fabs(roi.height) * rounding;
    visit = {BinFinder<W>::of(grid.v, cos, sin, radius), BinFinder<W>::of(grid.u, -sin, cos, radius), grid};
    return grid.reach(bins);
  }

  __device__ __forceinline__ static W weight(const RotatedGrid<W>& grid, int bin_y, int bin_x, int y, int x) {
    W sum = 0;
    const auto add = [&](W at_v, W at_u) {
      sum = fma(weight_on(W(y), settled(grid.y_of(at_v, at_u), W(grid.height))),
                weight_on(W(x), settled(grid.x_of(at_v, at_u), W(grid.width))), sum);
    };
    if (grid.v.samples == 2 && grid.u.samples == 2) {
      each<4>([&](int i) { add(grid.v.position(bin_y, i / 2), grid.u.position(bin_x, i % 2)); });
    } else {
      const Window cell{{y, y + 1}, {x, x + 1}};
      const Span rows = grid.rows_near(bin_y, cell);
#pragma unroll 1
      for (int row = rows.begin; row < rows.end; ++row) {
        const W at_v = grid.v.position(bin_y, row);
        const Span columns = grid.columns_near(bin_x, at_v, cell);
#pragma unroll 1
        for (int column = columns.begin; column < columns.end; ++column)
          add(at_v, grid.u.position(bin_x, column));
      }
    }
    return sum * grid.share;
  }

  template <class Add>
  __device__ __forceinline__ void for_each_bin(const Pooling& p, const Visit& visit, int y, int x,
                                               Add add) const {
    const W from_y = W(y) - visit.grid.y, from_x = W(x) - visit.grid.x;
    const Span rows = visit.down.near(from_y, from_x, p.bins_y),
               columns = visit.across.near(from_y, from_x, p.bins_x);
    if (columns.empty()) return;
    // One loop, so that a warp goes round as often as its busiest lane.
#pragma unroll 1
    for (int bin_y = rows.begin, bin_x = columns.begin; bin_y < rows.end;) {
      const W part = weight(visit.grid, bin_y, bin_x, y, x);
      if (part != 0) add(bin_y * p.bins_x + bin_x, part);
      if (++bin_x == columns.end) bin_x = columns.begin, ++bin_y;
    }
  }
};

template <class T>
bool gathering_pays(const Pooling& p) {
  if (sizeof(T) == 2 && crowding(p) < 1) return p.channels >= 4;
  return p.channels >= 16 && p.bins_y * p.bins_x >= 4 && crowding(p) >= 0.01;
}

}  // namespace

void roi_align_rotated_backward(const Pooling& p, int ratio, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    linear_backward<T>(p, RotatedGather<Work<T>>{{{}, ratio}}, gathering_pays<T>(p), queue);
  });
}

}  // namespace roiops::cuda
