// The mean of a rotated bin's samples, and its gradient. Nothing is separable here, and a record of every
// sample would outgrow the caches. So each row of bins works its samples out afresh, a vector of them at a
// time, which costs a small part of what blending them then does.
#include "common/roi_align_rotated.h"
#include "cpu/simd/pooling.h"

namespace roiops::cpu::ROIOPS_ISA {

// Rows of samples. Each has four cells, of which `top` and `left` name the first.
template <class W>
struct Samples {
  static constexpr int kNoCells = INT32_MIN;

  int* top;  // inverted if any cell has weight 0, and kNoCells if all have
  int* left;
  W* weights;  // of the cells in row order, `plane` apart
  int64_t pitch, plane;
  int across;  // in each row of one bin
};

// Lists the samples of one RoI. It is out of line, so that all views and element types share it.
template <class W>
class Lister {
 public:
  // Cells outside `rows` get weight 0.
  Lister(const Part& part, int bins_x, Span rows)
      : grid_(load_bits<RotatedGrid<W>>(part.record)),
        memory_(part.line),
        bins_x_(bins_x),
        rows_(rows),
        cut_(rows.size() < part.roi.window.y.size()),
        by_rows_(double(grid_.v.samples) * grid_.u.samples * bins_x <= kMostListed) {}

  // Whether a whole row of bins is listed at once. If not, most samples may be far off the map.
  bool by_rows() const { return by_rows_; }

  __attribute__((noinline)) bool misses(int bin_y) const {
    return rows_.empty() || (cut_ && grid_.reach({{bin_y, bin_y + 1}, {0, bins_x_}}).y.within(rows_).empty());
  }

  __attribute__((noinline)) Samples<W> row_of_bins(int bin_y) {
    const int across = grid_.u.samples;
    if (!along_) {
      make_room(grid_.v.samples, across * bins_x_, across);
      for (int x = 0, at = 0; x < bins_x_; ++x) {
        for (int index = 0; index < across; ++index) along_[at++] = grid_.u.position(x, index);
      }
    }
    return list(bin_y, {0, grid_.v.samples});
  }

  __attribute__((noinline)) Span rows_on_map(int bin_y) const {
    return grid_.rows_near(bin_y, grid_.whole_map());
  }

  __attribute__((noinline)) Samples<W> row_of_samples(int bin_y, int row, int bin_x) {
    const Span near = grid_.columns_near(bin_x, grid_.v.position(bin_y, row), grid_.whole_map());
    if (near.empty()) return {};
    make_room(1, near.size(), near.size());
    for (int i = 0; i < near.size(); ++i) along_[i] = grid_.u.position(bin_x, near.begin + i);
    return list(bin_y, {row, row + 1});
  }

 private:
  using V = Vector<W>;
  static constexpr int L = kLanes<W>, kMostListed = 1 << 14;

  void make_room(int rows, int columns, int across) {
    const int64_t pitch = ceil_div(columns, L) * L, plane = pitch * rows;
    along_ = memory_.hold<W>(pitch + 6 * plane);
    int* cells = reinterpret_cast<int*>(along_ + pitch + 4 * plane);
    samples_ = {cells, cells + plane, along_ + pitch, pitch, plane, across};
    store(along_ + pitch - L, V{});
  }

  // RotatedGrid::sample on vectors.
  ROIOPS_INLINE Samples<W> list(int bin_y, Span rows) const {
    using Ints = Lanes<int32_t, W>;
    const RotatedGrid<W> grid = grid_;
    const Samples<W> out = samples_;
    const W *const along = along_, first_row = rows_.begin, last_row = rows_.end - 1;
    const bool cut = cut_;
    const V zero{}, height = splat<V>(W(grid.height)), width = splat<V>(W(grid.width));
    int64_t at = 0;
    for (int row = rows.begin; row < rows.end; ++row) {
      const V v = splat<V>(grid.v.position(bin_y, row));
      for (int64_t column = 0; column < out.pitch; column += L, at += L) {
        const V u = load(along + column), raw_y = grid.y_of(v, u), raw_x = grid.x_of(v, u);
        const V y = clamp(raw_y, zero, height - 1), x = clamp(raw_x, zero, width - 1);
        const Ints top = __builtin_convertvector(y, Ints), left = __builtin_convertvector(x, Ints);
        const V whole_y = __builtin_convertvector(top, V);
        const V past_y = y - whole_y, past_x = x - __builtin_convertvector(left, V);
        const V inside = lesser(lesser(raw_y + 1, height - raw_y), lesser(raw_x + 1, width - raw_x));
        const V share = inside >= 0 ? splat<V>(grid.share) : zero;
        V upper = (1 - past_y) * share, lower = past_y * share;
        if (cut) {
          const V before = whole_y - first_row, after = last_row - whole_y;
          upper = lesser(before, after) >= 0 ? upper : zero;
          lower = lesser(before + 1, after - 1) >= 0 ? lower : zero;
        }
        const V weights[] = {upper * (1 - past_x), upper * past_x, lower * (1 - past_x), lower * past_x};
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) store(out.weights + k * out.plane + at, weights[k]);
        const V least = lesser(lesser(weights[0], weights[1]), lesser(weights[2], weights[3]));
        const Ints marked = __builtin_convertvector(upper + lower > 0, Ints)
                                ? top ^ __builtin_convertvector(least == 0, Ints)
                                : splat<Ints>(out.kNoCells);
        memcpy(out.top + at, &marked, sizeof marked), memcpy(out.left + at, &left, sizeof left);
      }
    }
    return out;
  }

  RotatedGrid<W> grid_;
  Scratch& memory_;
  int bins_x_;
  Span rows_;
  bool cut_, by_rows_;
  W* along_ = nullptr;  // u, for each sample of a row
  Samples<W> samples_{};
};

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
    each_bin<false>(view, part, part.roi.window.y, bins);
  }

  template <class View, class Bins>
  ROIOPS_INLINE void spread(const View& view, const Part& part, Bins bins) const {
    each_bin<true>(view, part, part.roi.window.y.within(view.rows), bins);
  }

 private:
  using Grid = RotatedGrid<W>;

  template <bool kBackward, class View, class Bins>
  ROIOPS_INLINE void each_bin(const View& view, const Part& part, Span rows, Bins& bins) const {
    using Value = typename View::Value;
    Lister<W> lister(part, bins_x_, rows);
    for (int y = part.bin_rows.begin; y < part.bin_rows.end; ++y) {
      const bool misses = lister.misses(y), listed = !misses && lister.by_rows();
      const Span batches = misses ? Span{} : listed ? Span{0, 1} : lister.rows_on_map(y);
      Samples<W> samples = listed ? lister.row_of_bins(y) : Samples<W>{};
      for (int x = 0; x < bins_x_; ++x, bins.next()) {
        Value totals[View::kDepth];
        ROIOPS_EACH_VECTOR(v) totals[v] = Value{};
        for (int batch = batches.begin; batch < batches.end; ++batch) {
          if (__builtin_expect(!listed, false)) samples = lister.row_of_samples(y, batch, x);
          Value values[View::kDepth];
          ROIOPS_EACH_VECTOR(v) values[v] = kBackward ? bins.get(v) : Value{};
          blend<kBackward>(view, samples, listed ? x * samples.across : 0, values);
          ROIOPS_EACH_VECTOR(v) totals[v] += values[v];
        }
        if constexpr (!kBackward) ROIOPS_EACH_VECTOR(v) bins.set(v, totals[v]);
      }
    }
  }

  // Adds one bin's cells to `values`, or `values` to them.
  template <bool kBackward, class View, class Value>
  ROIOPS_INLINE static void blend(const View& view, const Samples<W>& samples, int64_t first, Value* values) {
    const int64_t down = view.row_stride, across = view.column_stride, plane = samples.plane;
    for (; first < plane; first += samples.pitch) {
      for (int64_t at = first; at < first + samples.across; ++at) {
        const int top = samples.top[at], left = samples.left[at];
        const W* weights = samples.weights + at;
        if (__builtin_expect(top >= 0, true)) {
          auto *a = opaque(view.at(top, left)), *b = opaque(a + across);
          auto *c = opaque(a + down), *d = opaque(c + across);
          const W wa = weights[0], wb = weights[plane], wc = weights[2 * plane], wd = weights[3 * plane];
          if constexpr (kBackward) {
            add(view, a, wa, values), add(view, b, wb, values), add(view, c, wc, values),
                add(view, d, wd, values);
          } else {
            ROIOPS_EACH_VECTOR(v) {
              values[v] += (wa * view.read(a, v) + wb * view.read(b, v)) +
                           (wc * view.read(c, v) + wd * view.read(d, v));
            }
          }
        } else if (top != samples.kNoCells) {
#pragma GCC unroll 1
          for (int k = 0; k < 4; ++k) {
            const W weight = weights[k * plane];
            if (weight == 0) continue;
            auto* cell = view.at(~top + k / 2, left + k % 2);
            if constexpr (kBackward) {
              add(view, cell, weight, values);
            } else {
              ROIOPS_EACH_VECTOR(v) values[v] += weight * view.read(cell, v);
            }
          }
        }
      }
    }
  }

  template <class View, class Value>
  ROIOPS_INLINE static void add(const View& view, W* cell, W weight, const Value* grad) {
    ROIOPS_EACH_VECTOR(v) view.write(cell, v, view.read(cell, v) + weight * grad[v]);
  }

  const Pooling& p_;
  int ratio_, bins_x_;
};

extern const PoolingKernels kRoiAlignRotated = kPoolingKernels<MeanOfRotatedBin>;

}  // namespace roiops::cpu::ROIOPS_ISA
