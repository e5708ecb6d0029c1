// The inner loops of NMS. For upright boxes they have no branch that depends on an overlap.
#include "cpu/boxes/simd/rotated_boxes.h"
#include "cpu/nms/nms_kernels.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

template <class W>
using Flags = Lanes<Integer<W>, W>;

// Tells which of a vector of boxes one box overlaps too much. Only the `open` lanes' answers matter.
template <template <class> class Shape, class W>
struct OverlapTest {
  ROIOPS_INLINE OverlapTest(const Box<W>& box, W threshold) : box(in_every_lane(box)), threshold(threshold) {}

  ROIOPS_INLINE Flags<W> neighbours(const Box<W*>& others, int64_t first, Flags<W> /* open */) const {
    return (Flags<W>)(iou(box, load_boxes(others, first)) > threshold);
  }

  const Box<Vector<W>> box;
  const W threshold;
};

// The rotated IoU is costly, so it comes after two cheap tests that pass every pair whose IoU can pass. Both
// err on that side where floats overflow or underflow.
template <class W>
struct OverlapTest<PreparedBox, W> {
  using V = Vector<W>;

  ROIOPS_INLINE OverlapTest(const PreparedBox<W>& box, W threshold)
      : box(in_every_lane(box)),
        threshold(threshold),
        shrink(shrink_factor(surely_below(threshold))),
        reach(box.half_width + box.half_height) {}

  ROIOPS_INLINE Flags<W> neighbours(const PreparedBox<W*>& others, int64_t first, Flags<W> open) const {
    const PreparedLanes<W> other = load_boxes(others, first);
    const V dx = other.x - box.x, dy = other.y - box.y, both = reach + (other.half_width + other.half_height);
    open &= (Flags<W>)(dx * dx + dy * dy <= (both * shrink) * (both * shrink) + kTiny);
    if (!in_some_lane(open) || !in_some_lane(open & ~ruled_out(other, both))) return Flags<W>{};
    return open & (Flags<W>)(overlaps<W>(box, other, Over::kUnion) > threshold);
  }

  // Whether the shrunken boxes are apart, or two sides cross too steeply to share enough area.
  ROIOPS_INLINE Flags<W> ruled_out(const PreparedLanes<W>& other, V both) const {
    const rotated::View<V> view = rotated::view_from(box, other);
    PreparedLanes<W> own_shrunk = box, other_shrunk = other;
    own_shrunk.half_width *= shrink, own_shrunk.half_height *= shrink;
    other_shrunk.half_width *= shrink, other_shrunk.half_height *= shrink;
    const V a = box.half_width, b = box.half_height, p = other.half_width, q = other.half_height;
    const V needed = lesser(a * b + p * q, splat<V>(1 / kTiny)) * ((1 - shrink) / 2) - kTiny;
    return (Flags<W>)((rotated::depth(own_shrunk, other_shrunk, view) < -(both * kErrorBound + kTiny)) |
                      (lesser(a * b, p * q) < needed) |
                      (lesser(a * p, b * q) < needed * greater(view.sin - kErrorBound, V{})) |
                      (lesser(a * q, b * p) < needed * greater(view.cos - kErrorBound, V{})));
  }

  static constexpr W kTiny = sizeof(W) == 8 ? 1e-300 : 1e-35, kErrorBound = sizeof(W) == 8 ? 1e-14 : 1e-6;
  const PreparedLanes<W> box;
  const W threshold, shrink, reach;
};

template <template <class> class Shape, class W>
Rank<W> keep_if_best(const NeighbourQuery<Shape, W>& query) {
  using Ranks = Lanes<Rank<W>, W>;
  const NeighbourQuery<Shape, W> c = query;
  const int32_t at = c.position;
  const OverlapTest<Shape, W> test(box_at(c.boxes, at), c.threshold);
  const Rank<W> own = c.ranks[at];
  Ranks best = splat<Ranks>(own);
  char* marked = static_cast<char*>(c.scratch);  // the ranks as they are to be if the box is kept
  for (int64_t i = 0; i < c.vector_count; ++i) {
    const Ranks ranks = load_bits<Ranks>(c.ranks + c.vectors[i]);
    const Flags<W> open = (Flags<W>)((ranks != kDecided<W>)&(ranks != own));
    const Ranks neighbour = (Ranks)test.neighbours(c.boxes, c.vectors[i], open), after = ranks | neighbour;
    best = lesser(best, ranks | ~neighbour);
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
ROIOPS_INLINE int32_t all_pairs_of_columns(const Shape<W*>& columns, uint32_t size, W threshold,
                                           int64_t limit, int32_t* kept) {
  constexpr uint32_t kStep = kLanes<W>;
  int32_t total = 0;
  Flags<W> dropped[kAllPairsVectors<Shape>], places;
  const uint32_t vectors = ceil_div(size, kStep);
  for (uint32_t v = 0; v < vectors; ++v) dropped[v] = Flags<W>{};
  for (uint32_t lane = 0; lane < kStep; ++lane) places[lane] = lane;
  for (uint32_t i = 0; i < size && total < limit; ++i) {
    if (dropped[i / kStep][i % kStep]) continue;
    kept[total++] = i;
    const OverlapTest<Shape, W> test(box_at(columns, i), threshold);
    for (uint32_t v = (i + 1) / kStep; v < vectors; ++v) {
      const Flags<W> later = (Flags<W>)(places > Integer<W>(i) - Integer<W>(v * kStep));
      dropped[v] |= test.neighbours(columns, v * kStep, later & ~dropped[v]);
    }
  }
  return total;
}

template <class W>
int32_t all_pairs(const Box<W>* boxes, int32_t count, W threshold, int64_t limit, int32_t* kept) {
  int32_t total = 0;
  in_blocks<W>(boxes, 0, count, [&](const BoxColumns<W>& columns, int64_t, uint32_t size) {
    total = all_pairs_of_columns(columns, size, threshold, limit, kept);
  });
  return total;
}

template <class W>
int32_t all_pairs(const RotatedBox<W>* boxes, int32_t count, W threshold, int64_t limit, int32_t* kept) {
  constexpr int kPitch = (kAllPairsVectors<PreparedBox> + 1) * kLanes<W>;
  alignas(Vector<W>) W values[sizeof(PreparedBox<W>) / sizeof(W) * kPitch];
  PreparedBox<W*> columns = columns_from<PreparedBox>(values, kPitch);
  for (int i = 0; i < count; i += kLanes<W>) {
    each_field(columns, load_prepared(boxes + i, count - i),
               [&](W* column, Vector<W> field) { store(column + i, field); });
  }
  return all_pairs_of_columns(columns, count, threshold, limit, kept);
}

}  // namespace

extern const AllNmsKernels kNmsKernels{{keep_if_best, all_pairs},
                                       {keep_if_best, all_pairs},
                                       {keep_if_best, all_pairs},
                                       {keep_if_best, all_pairs}};

}  // namespace roiops::cpu::ROIOPS_ISA
