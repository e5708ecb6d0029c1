// The inner loops of NMS, which have no branch that depends on an overlap.
#include "cpu/nms_kernels.h"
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

template <class W>
int32_t nms_sweep(const Box<W>* boxes, int32_t count, W threshold, int64_t limit, int32_t* kept) {
  using Mask = Lanes<Integer<W>, W>;
  constexpr uint32_t kStep = kLanes<W>;
  int32_t total = 0;
  in_blocks<W>(boxes, 0, count, [&](const BoxColumns<W>& columns, int64_t, uint32_t size) {
    Mask dropped[kSweptVectors];
    const uint32_t vectors = ceil_div(size, kStep);
    for (uint32_t v = 0; v < vectors; ++v) dropped[v] = Mask{};
    for (uint32_t i = 0; i < size && total < limit; ++i) {
      if (dropped[i / kStep][i % kStep]) continue;
      kept[total++] = i;
      const auto box = in_every_lane<W>({columns.x1[i], columns.y1[i], columns.x2[i], columns.y2[i]});
      for (uint32_t v = (i + 1) / kStep; v < vectors; ++v)
        dropped[v] |= (Mask)(iou(box, load_boxes(columns, v * kStep)) > threshold);
    }
  });
  return total;
}

extern const NmsKernels<float> kNmsOfFloat{nms_contest<float>, nms_sweep<float>};
extern const NmsKernels<double> kNmsOfDouble{nms_contest<double>, nms_sweep<double>};

}  // namespace roiops::cpu::ROIOPS_ISA
