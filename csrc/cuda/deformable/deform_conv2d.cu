// The points of a deformable convolution, for the kernels in sampling.cuh and backward.cuh.
#include "common/deformable/deform_conv2d.h"
#include "cuda/deformable/backward.cuh"

namespace roiops::cuda {
namespace {

struct ConvolutionPoints {
  static constexpr bool kOnePerQuery = true;

  Convolution p;
  Divisor taps, kernel_width, output_width;

  explicit ConvolutionPoints(const Convolution& p)
      : p(p),
        taps(Divisor::of(p.taps())),
        kernel_width(Divisor::of(p.x.kernel)),
        output_width(Divisor::of(p.x.output_size)) {}

  ROIOPS_INLINE int per_query() const { return 1; }
  LevelSource levels() const { return {{{p.y.size, p.x.size, 0, 0, 1}}, 1, nullptr, nullptr}; }
  __device__ __forceinline__ void prepare(LevelTable&) const {}

  struct Tap {
    uint32_t pixel, tap, channel;  // the mask's channel
  };

  __device__ __forceinline__ Tap tap_of(PointId id) const {
    const uint32_t tap = taps.divmod(id.query);
    return {p.first_pixel + id.query, tap, id.plane.head * taps.value + tap};
  }

  template <class T, class W = Work<T>>
  __device__ __forceinline__ Point<W> read(const LevelTable&, PointId id) const {
    const Tap at = tap_of(id);
    const auto value = [&](const PixelValues& values, uint32_t channel) {
      return values.read<T>(id.plane.image * values.image_stride + channel * values.channel_stride +
                            at.pixel * values.pixel_stride);
    };
    const W dy = value(p.offset, 2 * at.channel), dx = value(p.offset, 2 * at.channel + 1);
    const W weight = p.mask.data ? value(p.mask, at.channel) : 1;
    uint32_t row = at.pixel, tap_row = at.tap;
    const uint32_t column = output_width.divmod(row), tap_column = kernel_width.divmod(tap_row);
    return Point<W>::at(p.y.origin(row, tap_row) + dy, p.x.origin(column, tap_column) + dx, weight,
                        {p.y.size, p.x.size, 0, p.cells, 0, 1}, p.slope_at_edge);
  }

  template <class T, class W = Work<T>>
  __device__ __forceinline__ void write_grads(const LevelTable&, PointId id, const Point<W>& point,
                                              const W (&dots)[4]) const {
    const Tap at = tap_of(id);
    const int64_t pixels = int64_t{p.y.output_size} * p.x.output_size;
    const int64_t channel = int64_t{id.plane.index} * taps.value + at.tap;  // among those of all images
    const auto write = [&](const PixelValues& values, int64_t channel, W grad) {
      values.write_grad<T>(channel * pixels + at.pixel, point.inside ? grad : 0);
    };
    write(p.offset, 2 * channel, point.between.slope_y(dots) * point.weight);
    write(p.offset, 2 * channel + 1, point.between.slope_x(dots) * point.weight);
    if (p.mask.grad) write(p.mask, channel, point.between.of(dots));
  }
};

}  // namespace

void deform_conv2d_forward(const Convolution& p, const Queue& queue) {
  sample_forward(ConvolutionPoints(p), queue);
}

void deform_conv2d_backward(const Convolution& p, const Queue& queue) {
  sample_backward(ConvolutionPoints(p), p.offset.grad != nullptr, {true, p.accumulate}, queue);
}

}  // namespace roiops::cuda
