// RoIAlign's weighted sum of a bin's cells, and its gradient. A tap is one cell with its weight. The sum is
// separable: a row of bins first blends its few rows of the map into a line, and each bin then blends a few
// entries of that. Mispredicted branches cost more than the sums, so all the loops of a RoI run the same
// number of times wherever they can.
#include "common/pooling/roi_align.h"
#include "cpu/pooling/simd/pooling.h"

namespace roiops::cpu::ROIOPS_ISA {

template <class W>
class MeanOfBin {
 public:
  static constexpr int kPlanesAtOnce = 4;

  explicit MeanOfBin(const PoolingCall& call)
      : p_(call.problem),
        sampling_(*static_cast<const Sampling*>(call.options)),
        bins_y_(p_.bins_y),
        bins_x_(p_.bins_x),
        header_((bins_y_ + bins_x_ + 5) / 2 * 8) {}

  ROIOPS_INLINE static Roi<W> read(const Pooling& p, int64_t index) { return read_roi<W>(p, index); }

  // A record starts with where the taps of each row and then of each column of bins begin, where they end,
  // and the last three fields of Record. The taps follow, and then the map's column for each entry of the
  // line.
  ROIOPS_INLINE size_t describe(const Roi<W>& roi, Footprint& footprint, Scratch& records) const {
    const AlignAxes<W> axes = align_axes(p_, roi, sampling_);
    const size_t at = footprint.record;
    Window& window = footprint.window;
    const int down = add_taps<false>(axes.y, 0, bins_y_, 0, window.y, records, at);
    const int all = add_taps<true>(axes.x, bins_y_, bins_x_, down, window.x, records, at);
    // The line holds the whole window, unless that has gaps enough to make an entry for each tap shorter.
    const bool whole = window.x.size() <= all - down;
    const int length = window.empty() ? 0 : whole ? window.x.size() : all - down;
    const size_t used = at + header_ + all * sizeof(Tap), end = used + (length + 1) / 2 * 8;
    char* record = records.hold<char>(end, used) + at;
    Tap* taps = reinterpret_cast<Tap*>(record + header_) + down;
    int* columns = reinterpret_cast<int*>(taps + (all - down));
    int* counts = reinterpret_cast<int*>(record) + bins_y_ + bins_x_;
    counts[1] = length;
    counts[2] = all - down == usual_taps(axes.x) * bins_x_ ? usual_taps(axes.x) : 0;
    counts[3] = counts[2] == 3 && whole && length > 0;
    for (int i = 0, before = 0; counts[3] && i < all - down; before = taps[i].cell, i += 3) {
      const auto follows = [&](int k) {
        return (taps[i + k].cell < 0) | (taps[i + k].cell == taps[i].cell + k);
      };
      counts[3] = (taps[i].cell >= before) & follows(1) & follows(2);
    }
    for (int i = 0; i < length; ++i)
      columns[i] = whole ? window.x.begin + i : greater(taps[i].cell, window.x.begin);
    for (int i = 0; i < all - down; ++i) {
      const int entry = whole ? taps[i].cell - window.x.begin : i;
      taps[i].cell = taps[i].cell < 0 || length == 0 ? length : entry;
    }
    const float reads = float(down) * length + float(bins_y_) * (all - down), bins = bins_y_ * bins_x_;
    footprint.vector_cost = 0.8f * reads + 5 * bins;
    footprint.plane_cost = reads + 2 * bins;
    return end;
  }

  ROIOPS_INLINE void skip(int64_t) const {}

  template <class View, class Bins>
  ROIOPS_INLINE void pool(const View& view, const Part& part, Bins bins) const {
    using Value = typename View::Value;
    const Record r = record_of(part);
    Value* line = part.line.hold<Value>((r.length + 1) * View::kDepth);
    ROIOPS_EACH_VECTOR(v) line[r.length * View::kDepth + v] = Value{};
    for (int y = part.bin_rows.begin; y < part.bin_rows.end; ++y) {
      const Tap *first = r.taps + r.starts[y], *last = r.taps + r.starts[y + 1];
      if constexpr (View::kFinite) {
        if (r.slides && first != last && last - first <= 4) {
          with_up_to_four(last - first, [&](auto count) { slide<count.value>(view, r, first, bins); });
          continue;
        }
      }
      const auto blend = [&](auto count, auto fresh, int64_t entry, auto cells, const W* weights) {
        Value* sums = line + entry * View::kDepth;
        ROIOPS_EACH_VECTOR(v) {
          Value sum = weights[0] * view.read(cells[0], v);
#pragma GCC unroll 4
          for (int k = 1; k < count.value; ++k) sum = add_weighted(sum, weights[k], view.read(cells[k], v));
          sums[v] = fresh.value ? sum : sums[v] + sum;
        }
      };
      if (first == last) {
        memset(line, 0, r.length * View::kDepth * sizeof(Value));
      } else {
        for_each_column(view, r, first, last, blend);
      }
      for_each_bin(r, [&](const Tap* taps, auto count) __attribute__((always_inline)) {
        const auto entry = [&](int k) { return opaque(line + int64_t{taps[k].cell} * View::kDepth); };
        Value sums[View::kDepth];
        const Value* head = entry(0);
        ROIOPS_EACH_VECTOR(v) sums[v] = taps[0].weight * head[v];
        for (int k = 1; k < count.value; ++k) {
          const Value* next = entry(k);
          ROIOPS_EACH_VECTOR(v) sums[v] = add_weighted(sums[v], taps[k].weight, next[v]);
        }
        ROIOPS_EACH_VECTOR(v) bins.set(v, sums[v]);
        bins.next();
      });
    }
  }

  template <class View, class Bins>
  ROIOPS_INLINE void add_gradient(const View& view, const Part& part, Bins bins) const {
    using Value = typename View::Value;
    const Record r = record_of(part);
    Value* line = part.line.hold<Value>((r.length + 1) * View::kDepth);
    for (int y = part.bin_rows.begin; y < part.bin_rows.end; ++y) {
      const Tap *first = r.taps + r.starts[y], *last = r.taps + r.starts[y + 1];
      while (first != last && first->cell < view.rows.begin) ++first;
      while (first != last && last[-1].cell >= view.rows.end) --last;
      if (first == last) {
        bins.skip(bins_x_);
        continue;
      }
      memset(line, 0, (r.length + 1) * View::kDepth * sizeof(Value));
      for_each_bin(r, [&](const Tap* taps, auto count) __attribute__((always_inline)) {
        Value grad[View::kDepth];
        ROIOPS_EACH_VECTOR(v) grad[v] = bins.get(v);
        for (int k = 0; k < count.value; ++k) {
          const W weight = taps[k].weight;
          Value* entry = opaque(line + int64_t{taps[k].cell} * View::kDepth);
          ROIOPS_EACH_VECTOR(v) entry[v] += weight * grad[v];
        }
        bins.next();
      });
      for_each_column(view, r, first, last,
                      [&](auto count, auto, int64_t entry, auto cells, const W* weights) {
                        ROIOPS_EACH_VECTOR(v) {
                          const Value grad = line[entry * View::kDepth + v];
#pragma GCC unroll 4
                          for (int k = 0; k < count.value; ++k)
                            view.write(cells[k], v, view.read(cells[k], v) + weights[k] * grad);
                        }
                      });
    }
  }

  template <bool kBackward, class T>
  ROIOPS_INLINE bool shortcut(const Roi<W>& roi, int64_t, const PlaneView<T>& view, PlaneBins<T> bins) const {
    if (sampling_.ratio == 1) return by_samples<kBackward, 1>(roi, view, bins);
    return sampling_.ratio == 2 ? by_samples<kBackward, 2>(roi, view, bins)
                                : by_samples<kBackward, 0>(roi, view, bins);
  }

 private:
  // Takes a few samples one by one. That multiplies cells by weights of 0 too, so it gives up if that could
  // matter.
  template <bool kBackward, int kRatio, class T>
  ROIOPS_INLINE bool by_samples(const Roi<W>& roi, const PlaneView<T>& view, PlaneBins<T> bins) const {
    constexpr int kMost = 64;
    const Sampling sampling{kRatio ? kRatio : sampling_.ratio, sampling_.aligned};
    const AlignAxes<W> axes = align_axes(p_, roi, sampling);
    const int down = axes.y.samples, across = axes.x.samples, channels = p_.channels;
    const int64_t samples = int64_t{down} * across;
    if (samples == 0 || samples > kMost || samples * bins.channel_stride > kMost) return false;
    W probe = 0;
    for (int i = 0; kBackward && i < channels * bins.channel_stride; ++i) probe += 0 * widen(bins.values[i]);
    if (probe != 0) return false;
    Sample<W> rows[kMost], columns[kMost];
    const auto sample = [](const AlignAxis<W>& axis, int count, Sample<W>* out)
                            __attribute__((always_inline)) {
                              for (int bin = 0; bin < count; ++bin) {
                                for (int index = 0; index < axis.samples; ++index)
                                  *out++ = axis.sample(bin, index);
                              }
                            };
    sample(axes.y, bins_y_, rows), sample(axes.x, bins_x_, columns);

    for (const Sample<W>* y = rows; y != rows + bins_y_ * down; y += down) {
      for (const Sample<W>* x = columns; x != columns + bins_x_ * across; x += across, bins.next()) {
        for (int channel = 0; channel < channels; ++channel) {
          W value = kBackward ? bins.get(channel) : 0;
          for (int i = 0; i < down; ++i) {
            for (int j = 0; j < across; ++j) {
              const auto blend = [&](int row, W weight) __attribute__((always_inline)) {
                T *low = view.at(row, x[j].low), *high = view.at(row, x[j].high);
                if constexpr (kBackward) {
                  view.write(low, channel, view.read(low, channel) + weight * value * x[j].low_weight);
                  view.write(high, channel, view.read(high, channel) + weight * value * x[j].high_weight);
                } else {
                  value += weight * (x[j].low_weight * view.read(low, channel) +
                                     x[j].high_weight * view.read(high, channel));
                }
              };
              blend(y[i].low, y[i].low_weight), blend(y[i].high, y[i].high_weight);
            }
          }
          if constexpr (!kBackward) bins.set(channel, value), probe += 0 * value;
        }
      }
    }
    return probe == 0;
  }

  // For a vertical tap, `cell` is a row of the map, and rises within a bin. For a horizontal one it is an
  // entry of the line, where the entry past the end serves the taps that only pad a bin.
  struct Tap {
    int cell;
    W weight;
  };

  struct Record {
    const int* starts;
    const Tap* taps;
    const int* columns;
    int length;
    int even;     // each column of bins has so many taps, or 0 if they differ
    bool slides;  // their taps are on three neighbouring columns each, and never go back
  };

  ROIOPS_INLINE Record record_of(const Part& part) const {
    const int *starts = reinterpret_cast<const int*>(part.record), *counts = starts + bins_y_ + bins_x_;
    const Tap* taps = reinterpret_cast<const Tap*>(part.record + header_);
    return {starts,    taps,      reinterpret_cast<const int*>(taps + counts[0]),
            counts[1], counts[2], counts[3] != 0};
  }

  // A bin with fewer taps across is padded to this many.
  ROIOPS_INLINE int usual_taps(const AlignAxis<W>& axis) const {
    return axis.samples < 2 ? 2 : axis.samples == 2 && axis.bin_size <= 2 ? 3 : 4;
  }

  // Appends one axis to the `count` taps of the record at `at`, and returns the new count. Samples that share
  // a cell share a tap.
  template <bool kPadded>
  ROIOPS_INLINE int add_taps(const AlignAxis<W>& axis, int first_bin, int bins, int count, Span& cells,
                             Scratch& records, size_t at) const {
    const int usual = usual_taps(axis);
    Span reached{axis.size, 0};
    for (int bin = 0; bin < bins; ++bin) {
      const Span near = axis.samples_near(bin, {0, axis.size});
      const size_t used = at + header_ + count * sizeof(Tap);
      char* record =
          records.hold<char>(used + (2 * lesser(near.size(), axis.size) + 4) * sizeof(Tap), used) + at;
      Tap* taps = reinterpret_cast<Tap*>(record + header_);
      const int first = count;
      // Samples are taken in rising order, so a cell that is not past the last tap has one of the last two.
      const auto add = [&](int cell, W weight) {
        if (weight == 0) return;
        if (count > first && cell <= taps[count - 1].cell) {
          taps[count - 1 - (count - 1 > first && cell < taps[count - 1].cell)].weight += weight;
        } else {
          taps[count++] = {cell, weight};
          reached = {lesser(reached.begin, cell), greater(reached.end, cell + 1)};
        }
      };
      for (int index = 0; index < near.size(); ++index) {
        const Sample<W> sample =
            axis.sample(bin, axis.bin_size < 0 ? near.end - 1 - index : near.begin + index);
        add(sample.low, sample.low_weight);
        add(sample.high, sample.high_weight);
      }

      while (kPadded && count < first + usual) taps[count++] = {-1, 0};
      int* starts = reinterpret_cast<int*>(record) + first_bin + bin;
      starts[0] = first, starts[1] = count;
    }
    cells = reached.empty() ? Span{} : reached;
    return count;
  }

  // Pools a row of bins with a sliding window. The three entries that a bin needs stay in registers in place
  // of the line, which halves the loads and stores. Taps that only pad now multiply real cells by 0, so those
  // must be finite.
  template <int kRows, class View, class Bins>
  ROIOPS_INLINE void slide(const View& view, const Record& r, const Tap* down, Bins& bins) const {
    int64_t rows[kRows];
    W weights[kRows];
    for (int k = 0; k < kRows; ++k)
      rows[k] = (down[k].cell - down->cell) * view.row_stride, weights[k] = down[k].weight;
    const auto* top = view.at(down->cell, r.columns[0]);
    const auto* const last = top + (r.length - 1) * view.column_stride;
    using Line = typename View::Value[View::kDepth];
    Line one = {}, two = {}, three = {};
    const Tap *taps = r.taps + r.starts[bins_y_], *const end = taps + 3 * bins_x_;
    int left_column = -2;
    // Reads the next column, and pools the bins that end on it. The three entries take turns as the newest,
    // so that none is ever moved.
    const auto step = [&](const Line& left, const Line& middle, Line& right) __attribute__((always_inline)) {
      ROIOPS_EACH_VECTOR(v) right[v] = weights[0] * view.read(top, v);
#pragma GCC unroll 4
      for (int k = 1; k < kRows; ++k) {
        const auto* cell = opaque(top + rows[k]);
        ROIOPS_EACH_VECTOR(v) right[v] = add_weighted(right[v], weights[k], view.read(cell, v));
      }
      top = top == last ? top : top + view.column_stride;
      for (; taps->cell == left_column; bins.next()) {
        const W a = taps[0].weight, b = taps[1].weight, c = taps[2].weight;
        ROIOPS_EACH_VECTOR(v) bins.set(v, add_weighted(add_weighted(a * left[v], b, middle[v]), c, right[v]));
        if ((taps += 3) == end) return bins.next(), false;
      }
      return ++left_column, true;
    };
    while (step(two, three, one) && step(three, one, two) && step(one, two, three)) {
    }
  }

  // Calls body(taps, count) for each column of bins. `count.value` is a constant if all have as many taps.
  template <class Body>
  ROIOPS_INLINE void for_each_bin(const Record& r, Body body) const {
    const int* starts = r.starts + bins_y_;
    if (r.even) {
      return with_up_to_four(r.even, [&](auto count) __attribute__((always_inline)) {
        for (const Tap *taps = r.taps + starts[0], *end = r.taps + starts[bins_x_]; taps != end;
             taps += count.value)
          body(taps, count);
      });
    }
    struct Count {
      int value;
    };
    for (int x = 0; x < bins_x_; ++x) body(r.taps + starts[x], Count{starts[x + 1] - starts[x]});
  }

  // Calls body(count, fresh, entry, cells, weights) for each entry of the line, with up to four of its cells
  // at a time.
  template <class View, class Body>
  ROIOPS_INLINE static void for_each_column(const View& view, const Record& r, const Tap* first,
                                            const Tap* last, Body body) {
    const auto visit = [&](const Tap* taps, auto count, auto fresh) __attribute__((always_inline)) {
      int64_t rows[count.value];
      W weights[count.value];
      for (int k = 0; k < count.value; ++k)
        rows[k] = (taps[k].cell - taps->cell) * view.row_stride, weights[k] = taps[k].weight;
      const int row = taps->cell;
      for (int64_t entry = 0; entry < r.length; ++entry) {
        auto* top = view.at(row, r.columns[entry]);
        decltype(top) cells[count.value];
        for (int k = 0; k < count.value; ++k) cells[k] = opaque(top + rows[k]);
        body(count, fresh, entry, cells, weights);
      }
    };
    // The remainder comes first, so that the rest are whole groups of four.
    const Tap* rest = first + (last - first - 1) % 4 + 1;
    with_up_to_four(rest - first, [&](auto count) __attribute__((always_inline)) {
      visit(first, count, std::true_type{});
    });
    for (; rest != last; rest += 4) visit(rest, Constant<4>{}, std::false_type{});
  }

  const Pooling& p_;
  Sampling sampling_;
  int bins_y_, bins_x_;
  size_t header_;
};

extern const PoolingKernels kRoiAlign = kPoolingKernels<MeanOfBin>;

}  // namespace roiops::cpu::ROIOPS_ISA
