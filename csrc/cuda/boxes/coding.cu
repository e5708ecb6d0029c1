// A thread encodes or decodes each box.
#include "common/boxes/coding.h"
#include "cuda/launch.cuh"

namespace roiops::cuda {
namespace {

constexpr int kThreads = 256;

template <class W>
__global__ void __launch_bounds__(kThreads) encode_boxes_forward(const BoxCoding p) {
  if (flat_thread() < p.rows) encode_row<W>(p, flat_thread());
}

template <class W>
__global__ void __launch_bounds__(kThreads) decode_boxes_forward(const BoxCoding p) {
  if (flat_thread() < p.rows) decode_row<W>(p, flat_thread());
}

}  // namespace

void encode_boxes(const BoxCoding& p, Stream stream) {
  launch(p.dtype == DType::kFloat64 ? encode_boxes_forward<double> : encode_boxes_forward<float>,
         ceil_div<int64_t>(p.rows, kThreads), kThreads, stream, p);
}

void decode_boxes(const BoxCoding& p, Stream stream) {
  launch(p.dtype == DType::kFloat64 ? decode_boxes_forward<double> : decode_boxes_forward<float>,
         ceil_div<int64_t>(p.rows, kThreads), kThreads, stream, p);
}

}  // namespace roiops::cuda
