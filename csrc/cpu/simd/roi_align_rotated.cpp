// The mean of a rotated bin's samples, and its gradient. Nothing is separable here, and a record of every
// sample would outgrow the caches. So each row of bins works its samples out afresh, a vector of them at a
// time, which costs a small part of what blending them then does.
#include "common/roi_align_rotated.h"
#include "cpu/simd/pooling.h"

namespace roiops::cpu::ROIOPS_ISA {

template <class W>
class MeanOfRotatedBin {
 public:
  static constexpr int kPlanesAtOnce = 4;

  explicit MeanOfRotatedBin(const PoolingCall& call)
      : p_(call.problem), ratio_(*static_cast<const int*>(call.options)), bins_x_(p_.bins_x) {}

  ROIOPS_INLINE static RotatedRoi<W> read(const Pooling& p, int64_t index) {
    return read_rotated_roi<W>(p, index);
  }

  // The record is the grid.
  ROIOPS_INLINE size_t describe(const RotatedRoi<W>& roi, Footprint& footprint, Scratch& records) const {
    const Grid grid = rotated_grid(p_, roi, ratio_);
    const size_t at = footprint.record, end = at + sizeof grid;
    memcpy(records.hold<char>(end, at) + at, &grid, sizeof grid);
    footprint.window = grid.reach({{0, p_.bins_y}, {0, bins_x_}});
    const float bins = p_.bins_y * bins_x_, all = bins * grid.v.samples * grid.u.samples;
    const float samples = ratio_ > 0 ? all : lesser(all, bins + 4.0f * footprint.window.cells());
    footprint.vector_cost = 3 * samples + 5 * bins;
    footprint.plane_cost = 5 * samples + 2 * bins;
    return end;
  }

  ROIOPS_INLINE void skip(int64_t) const {}

  template <bool kBackward, class View, class Bins>
  ROIOPS_INLINE bool shortcut(const RotatedRoi<W>&, int64_t, const View&, const Bins&) const {
    return false;
  }

  template <class View, class Bins>
  ROIOPS_INLINE void pool(const View& view, const Part& part, Bins bins) const {
    using Value = typename View::Value;
    Value sums[View::kDepth] = {};
    const auto one = [&](const auto* cell, W weight) {
      ROIOPS_EACH_VECTOR(v) sums[v] += weight * view.read(cell, v);
    };
    const auto four = [&](const auto& cells, const W* weights) {
      ROIOPS_EACH_VECTOR(v) {
        sums[v] += (weights[0] * view.read(cells[0], v) + weights[1] * view.read(cells[1], v)) +
                   (weights[2] * view.read(cells[2], v) + weights[3] * view.read(cells[3], v));
      }
    };
    for_each_bin<false>(view, part, bins, one, four, [&](auto visit) {
      Value total[View::kDepth] = {};
      visit([&] { ROIOPS_EACH_VECTOR(v) total[v] += sums[v], sums[v] = Value{}; });
      ROIOPS_EACH_VECTOR(v) bins.set(v, total[v]);
    });
  }

  template <class View, class Bins>
  ROIOPS_INLINE void spread(const View& view, const Part& part, Bins bins) const {
    typename View::Value grad[View::kDepth];
    const auto one = [&](auto* cell, W weight) {
      ROIOPS_EACH_VECTOR(v) view.write(cell, v, view.read(cell, v) + weight * grad[v]);
    };
    const auto four = [&](const auto& cells, const W* weights) {
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) one(cells[k], weights[k]);
    };
    for_each_bin<true>(view, part, bins, one, four, [&](auto visit) {
      ROIOPS_EACH_VECTOR(v) grad[v] = bins.get(v);
      visit([] {});
    });
  }

 private:
  using Grid = RotatedGrid<W>;
  using V = Vector<W>;
  static constexpr int L = kLanes<W>;
  static constexpr int kMostListed = 1 << 16;  // samples in a row of bins

  // The samples of a row of bins, in row order.
  struct Listed {
    int* offsets;  // from the window's corner to the first of four cells, inverted if any has weight 0
    W* weights;    // of those cells in row order, `plane` apart
    int pitch, plane;
  };

  // Calls bin(visit) for each bin of the part. visit(flush) hands the bin's cells to `one` or `four`, and
  // calls flush() after each run of samples that is short enough to sum accurately.
  template <bool kBackward, class View, class Bins, class One, class Four, class Bin>
  ROIOPS_INLINE void for_each_bin(const View& view, const Part& part, Bins& bins, One one, Four four,
                                  Bin bin) const {
    const Grid grid = load_bits<Grid>(part.record);
    const Window window = part.roi.window;
    const Span rows = kBackward ? window.y.within(view.rows) : window.y;
    const int down = grid.v.samples, across = grid.u.samples;
    const int64_t row_stride = view.row_stride, column_stride = view.column_stride;
    const int64_t pitch = ceil_div<int64_t>(int64_t{across} * bins_x_, L) * L;
    if (window.empty() || double(pitch) * down > kMostListed ||
        window.y.size() * row_stride + window.x.size() * column_stride > INT32_MAX) {
      for (int y = part.bin_rows.begin; y < part.bin_rows.end; ++y) {
        for (int x = 0; x < bins_x_; ++x, bins.next())
          bin([&](auto flush) { one_by_one(view, grid, y, x, {rows, window.x}, one, flush); });
      }
      return;
    }
    const int plane = pitch * down;
    W* along = part.line.hold<W>(pitch + 5 * plane);
    const Listed listed{reinterpret_cast<int*>(along + pitch + 4 * plane), along + pitch, int(pitch), plane};
    store(along + pitch - L, V{});
    for (int x = 0, at = 0; x < bins_x_; ++x) {
      for (int index = 0; index < across; ++index) along[at++] = grid.u.position(x, index);
    }
    auto* const corner = view.at(window.y.begin, window.x.begin);
    const bool cut = rows.size() < window.y.size();
    for (int y = part.bin_rows.begin; y < part.bin_rows.end; ++y) {
      if (cut && grid.reach({{y, y + 1}, {0, bins_x_}}).y.within(rows).empty()) {
        bins.skip(bins_x_);
        continue;
      }
      list<kBackward>(grid, y, along, window, rows, row_stride, column_stride, listed);
      for (int x = 0; x < bins_x_; ++x, bins.next()) {
        bin([&](auto flush) {
          for (int64_t first = x * across; first < plane; first += pitch) {
            for (int64_t at = first; at < first + across; ++at) {
              const W* column = listed.weights + at;
              const W weights[] = {column[0], column[plane], column[2 * plane], column[3 * plane]};
              const int offset = listed.offsets[at];
              const auto four_at = [&](auto* top, auto body) {
                decltype(top) const cells[] = {top, top + column_stride, top + row_stride,
                                               top + row_stride + column_stride};
                body(cells);
              };
              if (__builtin_expect(offset >= 0, true)) {
                four_at(opaque(corner + offset), [&](const auto& cells) { four(cells, weights); });
              } else if (offset != kNoCells) {
                four_at(corner + ~offset, [&](const auto& cells) {
#pragma GCC unroll 4
                  for (int k = 0; k < 4; ++k) {
                    if (weights[k] != 0) one(cells[k], weights[k]);
                  }
                });
              }
            }
          }
          flush();
        });
      }
    }
  }

  static constexpr int kNoCells = INT32_MIN;

  // Grid::sample on vectors. Cells outside `rows` get weight 0.
  template <bool kCut>
  ROIOPS_INLINE static void list(const Grid& grid, int bin_y, const W* along, Window window, Span rows,
                                 uint32_t row_stride, uint32_t column_stride, const Listed& out) {
    using Ints = Lanes<int32_t, W>;
    using Bits = Lanes<uint32_t, W>;
    const V zero{}, height = splat<V>(W(grid.height)), width = splat<V>(W(grid.width));
    for (int row = 0, at = 0; row < grid.v.samples; ++row) {
      const V v = splat<V>(grid.v.position(bin_y, row));
      for (int column = 0; column < out.pitch; column += L, at += L) {
        const V u = load(along + column), raw_y = grid.y_of(v, u), raw_x = grid.x_of(v, u);
        const V y = clamp(raw_y, zero, height - 1), x = clamp(raw_x, zero, width - 1);
        const Ints top = __builtin_convertvector(y, Ints), left = __builtin_convertvector(x, Ints);
        const V whole_y = __builtin_convertvector(top, V);
        const V past_y = y - whole_y, past_x = x - __builtin_convertvector(left, V);
        const V inside = lesser(lesser(raw_y + 1, height - raw_y), lesser(raw_x + 1, width - raw_x));
        const V share = inside >= 0 ? splat<V>(grid.share) : zero;
        V upper = (1 - past_y) * share, lower = past_y * share;
        if constexpr (kCut) {
          const V before = whole_y - W(rows.begin), after = W(rows.end - 1) - whole_y;
          upper = lesser(before, after) >= 0 ? upper : zero;
          lower = lesser(before + 1, after - 1) >= 0 ? lower : zero;
        }
        const V weights[] = {upper * (1 - past_x), upper * past_x, lower * (1 - past_x), lower * past_x};
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) store(out.weights + k * out.plane + at, weights[k]);
        const V least = lesser(lesser(weights[0], weights[1]), lesser(weights[2], weights[3]));
        const Ints offset =
            (Ints)((Bits)(top - window.y.begin) * row_stride + (Bits)(left - window.x.begin) * column_stride);
        const Ints marked = __builtin_convertvector(upper + lower > 0, Ints)
                                ? offset ^ __builtin_convertvector(least == 0, Ints)
                                : splat<Ints>(kNoCells);
        memcpy(out.offsets + at, &marked, sizeof marked);
      }
    }
  }

  // For a RoI with too many samples to list, of which most may be far from `cells`.
  template <class View, class One, class Flush>
  ROIOPS_INLINE static void one_by_one(const View& view, const Grid& grid, int bin_y, int bin_x, Window cells,
                                       One one, Flush flush) {
    const Span rows = cells.empty() ? Span{} : grid.rows_near(bin_y, grid.whole_map());
    for (int row = rows.begin; row < rows.end; ++row) {
      const W v = grid.v.position(bin_y, row);
      const Span columns = grid.columns_near(bin_x, v, grid.whole_map());
      for (int column = columns.begin; column < columns.end; ++column) {
        const RotatedSample<W> sample = grid.sample(v, grid.u.position(bin_x, column));
        const auto blend = [&](int y, W weight) {
          if (y < cells.y.begin || y >= cells.y.end) return;
          const W left = weight * sample.x.low_weight, right = weight * sample.x.high_weight;
          if (left != 0) one(view.at(y, sample.x.low), left);
          if (right != 0) one(view.at(y, sample.x.high), right);
        };
        blend(sample.y.low, sample.y.low_weight), blend(sample.y.high, sample.y.high_weight);
      }
      flush();
    }
  }

  const Pooling& p_;
  int ratio_, bins_x_;
};

extern const PoolingKernels kRoiAlignRotated = kPoolingKernels<MeanOfRotatedBin>;

}  // namespace roiops::cpu::ROIOPS_ISA
