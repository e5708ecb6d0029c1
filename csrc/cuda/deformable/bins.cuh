// The gradient of the maps comes from a counting sort of the points, and then a sum for each cell. That takes
// one integer atomic for each point, where scattering takes a float atomic for each corner and channel, and
// it writes each cell once, in its own type. It needs 20 bytes for each point in float32, or 24 to be
// ordered.
//
// A point goes into the bin of its first corner on the map, so a cell finds its points in four bins. The
// atomics leave a bin in any order. A deterministic call therefore ranks each point among those of its bin,
// which is quadratic. To keep that short it divides each bin into slices, by the low bits of the query.
#pragma once

#include "cuda/deformable/deformable.cuh"

namespace roiops::cuda {

// How a point's weight is divided along one axis, between its bin's cell and the next. The number is the next
// cell's share, or minus the first cell's if the point does not read the next. A share of 0 is not the same
// as none, since it passes NaN on.
template <class W>
struct AxisShares {
  W code;

  __device__ __forceinline__ static AxisShares of(W fraction, bool reads_low, bool reads_high) {
    return {reads_low && reads_high ? fraction : -(reads_low ? 1 - fraction : fraction)};
  }
  __device__ __forceinline__ bool reads(bool next) const { return !next || !signbit(code); }
  __device__ __forceinline__ W share(bool next) const {
    return next ? code : signbit(code) ? -code : 1 - code;
  }
};

template <class W>
struct alignas(16) BinnedPoint {
  uint32_t number;  // within its plane, by query and then point
  AxisShares<W> y, x;
  W weight;
};

struct Bins {
  uint32_t cells, slices, points;  // `points` are those of one plane
  Divisor per_query;
  uint32_t* used;  // [planes]: how many of the plane's places the bins have taken so far
  // [planes, slices + 1, cells]: at first each slice's count, and then its first place, and the bin's end.
  uint32_t* starts;
  uint32_t* arrivals;  // [planes, points]: how many points reached each one's slice before it
  uint32_t* numbers;   // [planes, points]: the points' numbers by place, only in a deterministic call
  void* sorted;        // [planes, points] of BinnedPoint

  __device__ __forceinline__ uint32_t* start(uint32_t plane, uint32_t slice, uint32_t cell) const {
    return starts + (int64_t{plane} * (slices + 1) + slice) * cells + cell;
  }
  __device__ __forceinline__ int64_t first_of(uint32_t plane) const { return int64_t{plane} * points; }

  // The point must have a corner on the map.
  template <class W>
  __device__ __forceinline__ uint32_t* start_for(PointId id, const Point<W>& point) const {
    const int cell = point.cell + (point.reads_row(0) ? 0 : point.width) + !point.reads_column(0);
    return start(id.plane.index, id.query & (slices - 1), cell);
  }
  __device__ __forceinline__ uint32_t& arrival(PointId id) const {
    return arrivals[first_of(id.plane.index) + (id.query * per_query.value + id.point)];
  }
};

// Where the sums go: into `p.grad_value`, which may be in the working precision and may be added to.
struct GradValueForm {
  bool wide, accumulate;
};

// Their counts start at 0.
Bins allocate_bins(const Sampled& p, int per_query, const Queue& queue);
void place_bins(const Sampled& p, const Bins& bins, Stream stream);
void sum_bins(const Sampled& p, const LevelSource& levels, const Bins& bins, GradValueForm form,
              Stream stream);

}  // namespace roiops::cuda
