// Threads split the rows of the grid.
#include "common/boxes/anchors.h"
#include "cpu/parallel.h"

namespace roiops::cpu {

void grid_anchors(const AnchorGrid& p, int threads) {
  parallel_ranges(p.rows, p.columns * p.base_count, threads, [p](int64_t begin, int64_t end) {
    Box<float>* out = p.out + begin * p.columns * p.base_count;
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < p.columns; ++column) {
        for (int64_t index = 0; index < p.base_count; ++index) *out++ = anchor_at(p, row, column, index);
      }
    }
  });
}

}  // namespace roiops::cpu
