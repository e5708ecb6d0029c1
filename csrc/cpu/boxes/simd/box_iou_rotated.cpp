// The boxes of one set lie in the lanes, and are compared with those of the other set one at a time. Most
// vectors are ruled out by their upright bounds.
#include "common/boxes/box_iou_rotated.h"
#include "cpu/boxes/simd/rotated_boxes.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

// Prepared boxes that fit in L1, padded with empty ones to whole vectors.
template <class W>
struct Block {
  static constexpr int kSize = 2048 / sizeof(W), kPitch = kSize + kLanes<W>;

  __attribute__((noinline)) Block(const RotatedBox<W>* from, int64_t left)
      : count(lesser<int64_t>(left, kSize)) {
    PreparedBox<W*> to = boxes();
    Box<W*> to_bounds = bounds();
    for (int i = 0; i < count; i += kLanes<W>) {
      const PreparedLanes<W> some = load_prepared(from + i, count - i);
      const auto put = [&](W* column, Vector<W> field) { store(column + i, field); };
      each_field(to, some, put), each_field(to_bounds, roiops::bounds(some), put);
    }
  }

  ROIOPS_INLINE Box<W*> bounds() { return columns_from<Box>(values, kPitch); }
  ROIOPS_INLINE PreparedBox<W*> boxes() { return columns_from<PreparedBox>(values + 4 * kPitch, kPitch); }

  alignas(Vector<W>) W values[11 * kPitch];
  const int count;
};

// out[i * single_stride + j * lane_stride] is the overlap of singles[i] and laned[j].
template <class W>
void fill_block(Block<W>& singles, Block<W>& laned, Over over, W* out, int64_t single_stride,
                int64_t lane_stride) {
  const int count = laned.count;
  for (int i = 0; i < singles.count; ++i, out += single_stride) {
    const Box<Vector<W>> around = in_every_lane(box_at(singles.bounds(), i));
    const PreparedLanes<W> box = in_every_lane(box_at(singles.boxes(), i));
    // Listing the vectors first saves a branch that cannot be predicted.
    int near[Block<W>::kSize / kLanes<W>], found = 0;
    for (int j = 0; j < count; j += kLanes<W>) {
      near[found] = j;
      found += in_some_lane(may_overlap(around, load_boxes(laned.bounds(), j)));
      if (lane_stride == 1) store_up_to(out + j, Vector<W>{}, count - j);
    }
    for (int j = 0; lane_stride != 1 && j < count; ++j) out[j * lane_stride] = 0;
    for (int k = 0; k < found; ++k) {
      const int j = near[k];
      const Vector<W> ratios = overlaps<W>(box, load_boxes(laned.boxes(), j), over);
      if (lane_stride == 1) {
        store_up_to(out + j, ratios, count - j);
      } else {
        for (int lane = 0; lane < lesser(kLanes<W>, count - j); ++lane)
          out[(j + lane) * lane_stride] = ratios[lane];
      }
    }
  }
}

template <class W>
void tile_overlaps(const RotatedIou& p, const PairTile& tile) {
  const auto* first = static_cast<const RotatedBox<W>*>(p.first) + tile.image * p.rows;
  const auto* second = static_cast<const RotatedBox<W>*>(p.second) + tile.image * p.columns;
  W* out = static_cast<W*>(p.out) + tile.image * p.rows * p.columns;
  const Over swapped = p.over == Over::kUnion   ? p.over
                       : p.over == Over::kFirst ? Over::kSecond
                                                : Over::kFirst;
  for (int64_t row = tile.begin_row; row < tile.end_row; row += Block<W>::kSize) {
    Block<W> rows(first + row, tile.end_row - row);
    if (p.is_paired()) {
      Block<W> partners(second + row, rows.count);
      for (int i = 0; i < rows.count; i += kLanes<W>) {
        const Vector<W> ratios =
            overlaps<W>(load_boxes(rows.boxes(), i), load_boxes(partners.boxes(), i), p.over);
        store_up_to(out + row + i, ratios, rows.count - i);
      }
      continue;
    }
    for (int64_t column = tile.begin_column; column < tile.end_column; column += Block<W>::kSize) {
      Block<W> columns(second + column, tile.end_column - column);
      W* corner = out + row * p.columns + column;
      if (2 * columns.count <= kLanes<W> && rows.count > columns.count) {
        fill_block(columns, rows, swapped, corner, 1, p.columns);
      } else {
        fill_block(rows, columns, p.over, corner, p.columns, 1);
      }
    }
  }
}

template <class W>
using Gradients = RotatedBox<Vector<W>>;

// Computes `overlap_gradient` in each lane.
template <class W>
__attribute__((noinline)) Gradients<W> gradients(const PreparedLanes<W>& first,
                                                 const PreparedLanes<W>& second, Over over,
                                                 const Vector<W>& grad) {
  const Overlap<Vector<W>> estimate = estimates<W>(first, second, over);
  Gradients<W> g{};
  if (in_some_lane(estimate.ratio > 0))
    g = weighted(estimate_gradient(first, second, over, estimate.ratio), grad, estimate.ratio);
  if constexpr (sizeof(W) == 4) {
    if (const auto needs_doubles = estimate.needs_doubles > 0; in_some_lane(needs_doubles)) {
      Gradients<double> exact[2];
      for (int half = 0; half < 2; ++half)
        exact[half] =
            gradients<double>(half_of(first, half), half_of(second, half), over, half_of(grad, half));
      const auto &low = exact[0], &high = exact[1];
      g = {needs_doubles ? joined(low.x, high.x) : g.x, needs_doubles ? joined(low.y, high.y) : g.y,
           needs_doubles ? joined(low.width, high.width) : g.width,
           needs_doubles ? joined(low.height, high.height) : g.height,
           needs_doubles ? joined(low.degrees, high.degrees) : g.degrees};
    }
  }
  return g;
}

template <class W>
ROIOPS_INLINE Vector<W> load_spaced(const W* from, int64_t stride, int count) {
  if (stride == 1) return load_up_to(from, count);
  if (stride == 0) return splat<Vector<W>>(*from);
  W lanes[kLanes<W>];
  for (int lane = 0; lane < kLanes<W>; ++lane) lanes[lane] = from[lesser(lane, count - 1) * stride];
  return load(lanes);
}

// The rows lie in the lanes, so each sums its columns in their order, whatever the number of threads.
template <class W>
void tile_gradients(const RotatedIouGradient& p, const PairTile& tile) {
  const auto* first = static_cast<const RotatedBox<W>*>(p.first) + tile.image * p.rows;
  const auto* second = static_cast<const RotatedBox<W>*>(p.second) + tile.image * p.columns;
  auto* out = static_cast<RotatedBox<W>*>(p.out) + tile.image * p.rows;
  const bool paired = p.is_paired();
  const int64_t row_stride = paired ? p.image_stride : p.row_stride;
  for (int64_t row = tile.begin_row; row < tile.end_row; row += Block<W>::kSize) {
    Block<W> rows(first + row, tile.end_row - row);
    for (int i = 0; i < rows.count; ++i) out[row + i] = {};
    for (int64_t column = 0; column < p.columns; column += Block<W>::kSize) {
      Block<W> others(second + (paired ? row : column), paired ? rows.count : p.columns - column);
      for (int i = 0; i < rows.count; i += kLanes<W>) {
        const int count = lesser(kLanes<W>, rows.count - i);
        const W* grads = static_cast<const W*>(p.grad) + tile.image * p.image_stride + (row + i) * row_stride;
        const PreparedLanes<W> boxes = load_boxes(rows.boxes(), i);
        Gradients<W> sum{};
        if (paired) {
          sum = gradients<W>(boxes, load_boxes(others.boxes(), i), p.over,
                             load_spaced(grads, row_stride, count));
        } else {
          const Box<Vector<W>> around = load_boxes(rows.bounds(), i);
          int near[Block<W>::kSize], found = 0;
          for (int j = 0; j < others.count; ++j) {
            near[found] = j;
            found += in_some_lane(may_overlap(around, in_every_lane(box_at(others.bounds(), j))));
          }
          for (int k = 0; k < found; ++k) {
            const Vector<W> grad =
                load_spaced(grads + (column + near[k]) * p.column_stride, row_stride, count);
            if (in_some_lane(grad != 0))
              sum += gradients<W>(boxes, in_every_lane(box_at(others.boxes(), near[k])), p.over, grad);
          }
        }
        for (int lane = 0; lane < count; ++lane)
          out[row + i + lane] +=
              {sum.x[lane], sum.y[lane], sum.width[lane], sum.height[lane], sum.degrees[lane]};
      }
    }
  }
}

void overlaps_of(const RotatedIou& p, const PairTile& tile) {
  with_work_type(p.dtype, [&](auto zero) { tile_overlaps<decltype(zero)>(p, tile); });
}

void gradients_of(const RotatedIouGradient& p, const PairTile& tile) {
  with_work_type(p.dtype, [&](auto zero) { tile_gradients<decltype(zero)>(p, tile); });
}

}  // namespace

extern const BoxIouRotatedKernels kBoxIouRotated{overlaps_of, gradients_of};

}  // namespace roiops::cpu::ROIOPS_ISA
