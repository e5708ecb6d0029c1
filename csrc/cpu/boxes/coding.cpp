// Threads split the rows, and code each with the scalar function that the GPU also uses.
#include "common/boxes/coding.h"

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

void encode_boxes(const BoxCoding& p, int threads) {
  for_each_row(p, threads, [&](auto zero, int64_t row) { encode_row<decltype(zero)>(p, row); });
}

void decode_boxes(const BoxCoding& p, int threads) {
  for_each_row(p, threads, [&](auto zero, int64_t row) { decode_row<decltype(zero)>(p, row); });
}

}  // namespace roiops::cpu
