// The inner loop of NMS, which has no branch that depends on an overlap.
#pragma once

#include "cpu/simd/boxes.h"

namespace roiops::cpu::ROIOPS_ISA {

template <class W>
Rank<W> nms_contest(const Contest<W>& contest) {
  using Ranks = Lanes<Rank<W>, W>;
  const Contest<W> c = contest;
  const int32_t at = c.position;
  const Box<Vector<W>> box =
      in_every_lane<W>({c.boxes.x1[at], c.boxes.y1[at], c.boxes.x2[at], c.boxes.y2[at]});
  const Rank<W> own = c.ranks[at];
  Ranks best = splat<Ranks>(own);
  char* marked = static_cast<char*>(c.scratch);  // the ranks as they are to be if the box wins
  for (int64_t i = 0; i < c.vector_count; ++i) {
    const Ranks ranks = load_bits<Ranks>(c.ranks + c.vectors[i]);
    const Ranks rival = (Ranks)(iou(box, load_boxes(c.boxes, c.vectors[i])) > c.threshold),
                after = ranks | rival;
    best = lesser(best, ranks | ~rival);
    memcpy(marked + i * sizeof after, &after, sizeof after);
  }
  Rank<W> winner = own;
  for (int lane = 0; lane < kLanes<W>; ++lane) winner = lesser<Rank<W>>(winner, best[lane]);
  if (winner != own) return winner;
  for (int64_t i = 0; i < c.vector_count; ++i)
    memcpy(c.ranks + c.vectors[i], marked + i * sizeof best, sizeof best);
  c.ranks[at] = kDecided<W>;
  return own;
}

}  // namespace roiops::cpu::ROIOPS_ISA
