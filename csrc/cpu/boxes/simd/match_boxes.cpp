// The two passes of match_boxes, with one box in each lane. The ground-truth boxes are proper or points.
#include "common/boxes/match_boxes.h"

#include "cpu/boxes/simd/boxes.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

template <class W>
void best_of_each(const MatchBoxes p, int64_t begin, int64_t end, W* best) {
  in_blocks<W>(p.boxes, begin, end, [&](const BoxColumns<W>& boxes, int64_t, int count) {
    for (int64_t t = 0; t < p.truth_count; ++t) {
      const Box<Vector<W>> truth = in_every_lane(static_cast<const Box<W>*>(p.truth)[t]);
      Vector<W> most{};
      for (int i = 0; i < count; i += kLanes<W>) most = greater(most, iou(truth, load_boxes(boxes, i)));
      for (int lane = 0; lane < kLanes<W>; ++lane) best[t] = greater<W>(best[t], most[lane]);
    }
  });
}

template <class W>
void match(const MatchBoxes p, int64_t begin, int64_t end) {
  using Index = Lanes<Integer<W>, W>;
  const W* best = static_cast<const W*>(p.truth_best);
  in_blocks<W>(p.boxes, begin, end, [&](const BoxColumns<W>& boxes, int64_t first, int count) {
    for (int i = 0; i < count; i += kLanes<W>) {
      const Box<Vector<W>> mine = load_boxes(boxes, i);
      Vector<W> most{};
      Index winner{}, index{}, is_best{};
      for (int64_t t = 0; t < p.truth_count; ++t, index += 1) {
        const Vector<W> overlap = iou(in_every_lane(static_cast<const Box<W>*>(p.truth)[t]), mine);
        winner = overlap > most ? index : winner;
        most = greater(most, overlap);
        if (best && best[t] > 0) is_best |= overlap == best[t];
      }
      for (int lane = 0; lane < lesser(kLanes<W>, count - i); ++lane) {
        p.out[first + i + lane] = match_of<W>(p, winner[lane], most[lane], is_best[lane]);
      }
      if (p.overlaps) store_up_to(static_cast<W*>(p.overlaps) + first + i, most, count - i);
    }
  });
}

void best_of_each_truth(const MatchBoxes& p, int64_t begin, int64_t end, void* best) {
  with_work_type(p.dtype,
                 [&](auto zero) { best_of_each(p, begin, end, static_cast<decltype(zero)*>(best)); });
}

void match_boxes(const MatchBoxes& p, int64_t begin, int64_t end) {
  with_work_type(p.dtype, [&](auto zero) { match<decltype(zero)>(p, begin, end); });
}

}  // namespace

extern const MatchBoxesKernels kMatchBoxes{best_of_each_truth, match_boxes};

}  // namespace roiops::cpu::ROIOPS_ISA
