// The inner loops of NMS. For upright boxes they have no branch that depends on an overlap.
#include "cpu/boxes/simd/rotated_boxes.h"
#include "cpu/nms/nms_kernels.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

template <class W>
using Flags = Lanes<Integer<W>, W>;

// Tells which of a vector of boxes one box overlaps too much. Only the `open` lanes' answers matter.
template <template <class> class Shape, class W>
struct Judge {
  ROIOPS_INLINE Judge(const Box<W>& box, W threshold) : box(in_every_lane(box)), threshold(threshold) {}

  ROIOPS_INLINE Flags<W> rivals(const Box<W*>& others, int64_t first, Flags<W> /* open */) const {
    return (Flags<W>)(iou(box, load_boxes(others, first)) > threshold);
  }

  const Box<Vector<W>> box;
  const W threshold;
};

// The IoU is dear, so it comes after two tests that pass every pair whose IoU can pass. Both err on that side
// where floats overflow or underflow.
template <class W>
struct Judge<TurnedBox, W> {
  using V = Vector<W>;

  ROIOPS_INLINE Judge(const TurnedBox<W>& box, W threshold)
      : box(in_every_lane(box)),
        threshold(threshold),
        core(core_share(surely_below(threshold))),
        reach(box.half_width + box.half_height) {}

  ROIOPS_INLINE Flags<W> rivals(const TurnedBox<W*>& others, int64_t first, Flags<W> open) const {
    const TurnedLanes<W> other = load_boxes(others, first);
    const V dx = other.x - box.x, dy = other.y - box.y, both = reach + (other.half_width + other.half_height);
    open &= (Flags<W>)(dx * dx + dy * dy <= (both * core) * (both * core) + kTiny);
    if (!in_some_lane(open) || !in_some_lane(open & ~ruled_out(other, both))) return Flags<W>{};
    return open & (Flags<W>)(overlaps<W>(box, other, Over::kUnion) > threshold);
  }

  // Whether the cores are apart, or two sides cross too steeply to share enough.
  ROIOPS_INLINE Flags<W> ruled_out(const TurnedLanes<W>& other, V both) const {
    const rotated::View<V> view = rotated::view_from(box, other);
    TurnedLanes<W> own_core = box, other_core = other;
    own_core.half_width *= core, own_core.half_height *= core;
    other_core.half_width *= core, other_core.half_height *= core;
    const V a = box.half_width, b = box.half_height, p = other.half_width, q = other.half_height;
    const V needed = lesser(a * b + p * q, splat<V>(1 / kTiny)) * ((1 - core) / 2) - kTiny;
    return (Flags<W>)((rotated::depth(own_core, other_core, view) < -(both * kBlur + kTiny)) |
                      (lesser(a * b, p * q) < needed) |
                      (lesser(a * p, b * q) < needed * greater(view.sin - kBlur, V{})) |
                      (lesser(a * q, b * p) < needed * greater(view.cos - kBlur, V{})));
  }

  static constexpr W kTiny = sizeof(W) == 8 ? 1e-300 : 1e-35, kBlur = sizeof(W) == 8 ? 1e-14 : 1e-6;
  const TurnedLanes<W> box;
  const W threshold, core, reach;
};

template <template <class> class Shape, class W>
Rank<W> contest(const Contest<Shape, W>& contest) {
  using Ranks = Lanes<Rank<W>, W>;
  const Contest<Shape, W> c = contest;
  const int32_t at = c.position;
  const Judge<Shape, W> judge(box_at(c.boxes, at), c.threshold);
  const Rank<W> own = c.ranks[at];
  Ranks best = splat<Ranks>(own);
  char* marked = static_cast<char*>(c.scratch);  // the ranks as they are to be if the box wins
  for (int64_t i = 0; i < c.vector_count; ++i) {
    const Ranks ranks = load_bits<Ranks>(c.ranks + c.vectors[i]);
    const Flags<W> open = (Flags<W>)((ranks != kDecided<W>)&(ranks != own));
    const Ranks rival = (Ranks)judge.rivals(c.boxes, c.vectors[i], open), after = ranks | rival;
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

template <template <class> class Shape, class W>
ROIOPS_INLINE int32_t sweep_columns(const Shape<W*>& columns, uint32_t size, W threshold, int64_t limit,
                                    int32_t* kept) {
  constexpr uint32_t kStep = kLanes<W>;
  int32_t total = 0;
  Flags<W> dropped[kSweptVectors<Shape>], places;
  const uint32_t vectors = ceil_div(size, kStep);
  for (uint32_t v = 0; v < vectors; ++v) dropped[v] = Flags<W>{};
  for (uint32_t lane = 0; lane < kStep; ++lane) places[lane] = lane;
  for (uint32_t i = 0; i < size && total < limit; ++i) {
    if (dropped[i / kStep][i % kStep]) continue;
    kept[total++] = i;
    const Judge<Shape, W> judge(box_at(columns, i), threshold);
    for (uint32_t v = (i + 1) / kStep; v < vectors; ++v) {
      const Flags<W> later = (Flags<W>)(places > Integer<W>(i) - Integer<W>(v * kStep));
      dropped[v] |= judge.rivals(columns, v * kStep, later & ~dropped[v]);
    }
  }
  return total;
}

template <class W>
int32_t sweep(const Box<W>* boxes, int32_t count, W threshold, int64_t limit, int32_t* kept) {
  int32_t total = 0;
  in_blocks<W>(boxes, 0, count, [&](const BoxColumns<W>& columns, int64_t, uint32_t size) {
    total = sweep_columns(columns, size, threshold, limit, kept);
  });
  return total;
}

template <class W>
int32_t sweep(const RotatedBox<W>* boxes, int32_t count, W threshold, int64_t limit, int32_t* kept) {
  constexpr int kPitch = (kSweptVectors<TurnedBox> + 1) * kLanes<W>;
  alignas(Vector<W>) W values[sizeof(TurnedBox<W>) / sizeof(W) * kPitch];
  TurnedBox<W*> columns = columns_from<TurnedBox>(values, kPitch);
  for (int i = 0; i < count; i += kLanes<W>) {
    each_field(columns, load_turned(boxes + i, count - i),
               [&](W* column, Vector<W> field) { store(column + i, field); });
  }
  return sweep_columns(columns, count, threshold, limit, kept);
}

}  // namespace

extern const AllNmsKernels kNmsKernels{
    {contest, sweep}, {contest, sweep}, {contest, sweep}, {contest, sweep}};

}  // namespace roiops::cpu::ROIOPS_ISA
