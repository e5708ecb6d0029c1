// The second boxes lie in the lanes, a block that fits in L1 at a time, and each first box is compared with
// them.
#include "common/boxes/box_iou.h"

#include "cpu/boxes/simd/boxes.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

template <class W>
void box_iou_rows(const BoxIou p, int64_t begin_row, int64_t end_row) {
  in_blocks<W>(p.second, 0, p.columns, [&](const BoxColumns<W>& boxes, int64_t first, int count) {
    for (int64_t row = begin_row; row < end_row; ++row) {
      const Box<Vector<W>> box = in_every_lane(proper_or_point(static_cast<const Box<W>*>(p.first)[row]));
      W* out = static_cast<W*>(p.out) + row * p.columns + first;
      for (int i = 0; i < count; i += kLanes<W>)
        store_up_to(out + i, iou(box, load_boxes(boxes, i)), count - i);
    }
  });
}

void rows(const BoxIou& p, int64_t begin_row, int64_t end_row) {
  with_work_type(p.dtype, [&](auto zero) { box_iou_rows<decltype(zero)>(p, begin_row, end_row); });
}

}  // namespace

extern const BoxIouKernels kBoxIou{rows};

}  // namespace roiops::cpu::ROIOPS_ISA
