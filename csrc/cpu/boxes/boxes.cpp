#include "common/boxes/boxes.h"
#include "cpu/boxes/kernels.h"
#include "cpu/parallel.h"

namespace roiops::cpu {
namespace {

template <class Body>
void for_each_row(const BoxCoding& p, int threads, Body body) {
  with_work_type(p.dtype, [&](auto zero) {
    parallel_ranges(p.rows, 15, threads, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) body(zero, row);
    });
  });
}

}  // namespace

void box_iou(const BoxIou& p, int threads) {
  parallel_ranges(p.images * p.rows, 2 + p.columns / 4.0, threads, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin / p.rows; image * p.rows < end; ++image) {
      const int64_t top = image * p.rows;
      kernels().box_iou(p.of_image(image), greater<int64_t>(begin - top, 0), lesser(end - top, p.rows));
    }
  });
}

void box_iou_backward(const BoxIouGradient& p, int threads) {
  with_work_type(p.dtype, [&](auto zero) {
    using W = decltype(zero);
    parallel_ranges(p.images * p.rows, 10 + 3.0 * p.columns, threads, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) static_cast<Box<W>*>(p.out)[row] = iou_gradient<W>(p, row);
    });
  });
}

void encode_boxes(const BoxCoding& p, int threads) {
  for_each_row(p, threads, [&](auto zero, int64_t row) { encode_row<decltype(zero)>(p, row); });
}

void decode_boxes(const BoxCoding& p, int threads) {
  for_each_row(p, threads, [&](auto zero, int64_t row) { decode_row<decltype(zero)>(p, row); });
}

}  // namespace roiops::cpu
