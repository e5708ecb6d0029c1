// RoIAlign's taps and accumulator, for the kernels of pooling_forward.cuh.
#include "cuda/pooling/pooling_forward.cuh"
#include "cuda/pooling/roi_align.cuh"

namespace roiops::cuda {
namespace {

template <class W>
struct RoiAlign : AlignElements<Upright<W>> {
  struct Partial {
    W value;

    __device__ __forceinline__ static Partial before(uint32_t) { return {0}; }
    __device__ __forceinline__ void add(W cell, Tap<W> tap, W&) { value = fma(tap.weight, cell, value); }
    __device__ __forceinline__ void merge(Partial other) { value += other.value; }
    __device__ __forceinline__ Partial from_lane(int distance) const {
      return {__shfl_xor_sync(kAllLanes, value, distance)};
    }
    // A cell of weight 0 does no harm unless it makes the sum NaN.
    __device__ __forceinline__ void finish(W& probe) const { probe += value; }
  };

  // The taps are every cell that the bin reaches or, if its samples lie further apart, the two cells of each
  // sample.
  struct Taps {
    AlignAxis<W> axis;
    int bin, first_cell, count;
    bool by_cell;

    __device__ __forceinline__ Tap<W> at(int index) const {
      if (by_cell) return {static_cast<uint32_t>(first_cell + index), axis.weight(bin, first_cell + index)};
      const Sample<W> sample = axis.sample(bin, index / 2);
      return {static_cast<uint32_t>(index % 2 ? sample.high : sample.low),
              index % 2 ? sample.high_weight : sample.low_weight};
    }
  };

  __device__ __forceinline__ Taps taps(const Pooling& p, const Roi<W>& roi, bool across, int bin) const {
    const Level& level = p.levels[roi.level];
    const AlignAxis<W> axis =
        align_axis(across ? roi.box.x1 : roi.box.y1, across ? roi.box.x2 : roi.box.y2,
                   across ? p.bins_x : p.bins_y, across ? level.width : level.height, this->sampling);
    const Span cells = axis.reach({bin, bin + 1});
    const bool by_cell = ceil_div(cells.size(), 2) <= axis.samples;
    return {axis, bin, cells.begin, by_cell ? cells.size() : 2 * axis.samples, by_cell};
  }
};

}  // namespace

void roi_align_forward(const Pooling& p, Sampling sampling, const Queue& queue) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    forward<T>(p, RoiAlign<Work<T>>{{{}, sampling}}, queue.allocate, queue.stream);
  });
}

}  // namespace roiops::cuda
