// The sampling of a deformable convolution, before its matrix product. A head is an offset group. A query is
// one tap of the kernel at one output pixel, with the taps of a pixel together, and it reads one point. So
// `out` is the matrix of columns, [images, pixels, taps, input channels].
#pragma once

#include "common/deformable/sampling.h"

namespace roiops {

// [images, channels, all output pixels] with any strides. Its gradient is dense, and a call writes its
// pixels.
struct PixelValues : PointValues {
  int64_t image_stride, channel_stride, pixel_stride;
};

struct ConvolutionAxis {
  int size, output_size, kernel, stride, padding, dilation;

  ROIOPS_INLINE int origin(int output, int tap) const { return output * stride - padding + tap * dilation; }
};

// One call takes a run of the output's pixels, in row order. `grad_value` is in the working precision.
struct Convolution : Sampled {
  ConvolutionAxis y, x;
  int first_pixel, pixels;
  PixelValues offset;  // its channels go by head, then tap, then (dy, dx)
  PixelValues
      mask;  // by head, then tap. With null data every weight is 1. It has a gradient if `offset` has.
  bool slope_at_edge;  // see is_inside
  bool accumulate;     // whether to add to `grad_value`, or else to write all of it

  ROIOPS_INLINE int taps() const { return y.kernel * x.kernel; }
};

// Converts dense [batch, rows, columns] to [batch, columns, rows]. The two types have one working precision.
struct Transposition {
  DType from_dtype, to_dtype;
  const void* from;
  void* to;
  int64_t batch;
  int rows, columns;  // their product is below 2^31
  int64_t to_stride;  // from one row of the output to the next. On CUDA it equals `rows`.
};

namespace cpu {
void deform_conv2d_forward(const Convolution& p, int threads);
void deform_conv2d_backward(const Convolution& p, int threads);
void transpose(const Transposition& p, int threads);
}  // namespace cpu

namespace cuda {
void deform_conv2d_forward(const Convolution& p, const Queue& queue);
void deform_conv2d_backward(const Convolution& p, const Queue& queue);
void transpose(const Transposition& p, Stream stream);
}  // namespace cuda

}  // namespace roiops
