// The maximum of a bin, and its gradient. A winner is the cell that holds a maximum. Lanes run along channels
// in a channel block, and along a row of the map when it is read by planes.
#include "common/pooling/roi_pool.h"
#include "cpu/pooling/simd/pooling.h"

namespace roiops::cpu::ROIOPS_ISA {

template <class W>
class MaxOfBin {
 public:
  static constexpr int kPlanesAtOnce = 1;

  explicit MaxOfBin(const PoolingCall& call)
      : p_(call.problem),
        argmax_(*static_cast<const Argmax*>(call.options)),
        bins_y_(p_.bins_y),
        bins_x_(p_.bins_x),
        channels_(p_.channels),
        backward_(call.backward) {}

  ROIOPS_INLINE static Roi<W> read(const Pooling& p, int64_t index) { return read_roi<W>(p, index); }

  // A record is the span of each row and then of each column of bins.
  ROIOPS_INLINE size_t describe(const Roi<W>& roi, Footprint& footprint, Scratch& records) const {
    const Level& level = p_.levels[roi.level];
    const size_t at = footprint.record, end = at + (bins_y_ + bins_x_) * sizeof(Span);
    Span *rows = reinterpret_cast<Span*>(records.hold<char>(end, at) + at), *columns = rows + bins_y_;

    const auto cut = [&](const PoolAxis<W>& axis, Span* spans) {
      int64_t total = 0;
      for (int bin = 0; bin < axis.bins; ++bin) {
        spans[bin] = axis.cells({bin, bin + 1});
        total += spans[bin].size();
      }
      return static_cast<float>(total);
    };
    const float down = cut(pool_axis(roi.box.y1, roi.box.y2, bins_y_, level.height), rows);
    const float across = cut(pool_axis(roi.box.x1, roi.box.x2, bins_x_, level.width), columns);

    footprint.window = {{rows[0].begin, rows[bins_y_ - 1].end}, {columns[0].begin, columns[bins_x_ - 1].end}};
    const float bins = bins_y_ * bins_x_, vectors = ceil_div(footprint.window.x.size(), kLanes<W>);
    const float scan = down * vectors * (level.column_stride == 1 ? 4 : 2 * kLanes<W>);
    footprint.vector_cost = 1.5f * down * across + 6 * bins;
    footprint.plane_cost = backward_ ? 3 * bins : scan + bins_y_ * (2 * across + 10) + 6 * bins;
    return end;
  }

  ROIOPS_INLINE void skip(int64_t roi) const {
    const int64_t row = int64_t{channels_} * bins_y_ * bins_x_;
    if (argmax_.data) memset(argmax_.at(roi * row), 0xff, row * argmax_.entry_bytes());
  }

  template <class T, int kDepth, bool kFinite, class Bins>
  ROIOPS_INLINE void pool(const VectorView<T, kDepth, kFinite>& view, const Part& part, Bins bins) const {
    !kFinite || argmax_.data ? scan<true>(view, part, bins) : scan<false>(view, part, bins);
  }

  // Lanes run along a row of the map, and find each column's winner in a row of bins. Those get keys that
  // order them as the op does, by value and then by place, so that a bin only has to find its greatest key.
  template <class T>
  ROIOPS_INLINE void pool(const PlaneView<T>& view, const Part& part, PlaneBins<T> bins) const {
    using Signed = Lanes<Integer<W>, W>;
    using Key = std::conditional_t<sizeof(W) == 8, __int128, int64_t>;
    constexpr int L = kLanes<W>;
    constexpr Integer<W> kMost = ~Unsigned{0} >> 1;
    const Level& level = p_.levels[part.roi.level];
    const Span *spans = spans_of(part), window = part.roi.window.x;
    const int64_t length = ceil_div(window.size(), L) * L;
    W* maxima = part.line.hold<W>(3 * length);
    Integer<W>* orders = reinterpret_cast<Integer<W>*>(maxima + length);
    Unsigned* places = reinterpret_cast<Unsigned*>(orders + length);
    Index lanes;
    for (int i = 0; i < L; ++i) lanes[i] = i;
    const ArgmaxRun run = argmax_run(part.roi.roi, part.channels.begin, channels_, bins_y_ * bins_x_);
    for (int64_t y = 0, entry = run.first; y < bins_y_; ++y) {
      const Span rows = spans[y];
      for (int x = window.begin; x < window.end && !rows.empty(); x += L) {
        const auto read = [&](int row) {
          const T* cells = view.at(row, x);
          if (view.column_stride == 1) return load_up_to(cells, level.width - x);
          Vector<W> values;
#pragma GCC unroll 16
          for (int i = 0; i < L; ++i)
            values[i] = widen(cells[lesser(i, window.end - 1 - x) * view.column_stride]);
          return values;
        };
        Index index = lanes + cell_of(level, rows.begin, x), winners = index;
        Vector<W> best = read(rows.begin);
        for (int row = rows.begin + 1; row < rows.end; ++row) {
          const Vector<W> values = read(row);
          const auto wins = beats(values, best);
          index += static_cast<Unsigned>(level.width);
          winners = wins ? index : winners;
          best = wins ? values : best;
        }
        const Signed bits = (Signed)best, magnitude = bits & kMost;
        const Signed order = best != best ? splat<Signed>(kMost) : bits < 0 ? -magnitude : magnitude;
        const Index place = best != best ? winners : ~winners;
        memcpy(maxima + (x - window.begin), &best, sizeof best);
        memcpy(orders + (x - window.begin), &order, sizeof order);
        memcpy(places + (x - window.begin), &place, sizeof place);
      }
      const auto key_of = [&](int i) { return orders[i] * (Key{1} << 8 * sizeof(W)) + places[i]; };
      for (int x = 0; x < bins_x_; ++x, bins.next(), entry += run.step) {
        const Span columns = spans[bins_y_ + x];
        W value = 0;
        uint32_t winner = kNoCell;
        if (!rows.empty() && !columns.empty()) {
          int best = columns.begin - window.begin;
          Key most = key_of(best);
          for (int i = best + 1; i < columns.end - window.begin; ++i) {
            const Key key = key_of(i);
            best += (i - best) & -int{key > most};
            most = greater(most, key);
          }
          value = maxima[best];
          winner = value != value ? places[best] : ~places[best];
        }
        bins.set(0, value);
        if (argmax_.data) with_entries([&](auto* entries) { entries[entry] = winner; });
      }
    }
  }

  // Every cell of the bin is offered the gradient, and takes it in the channels where it won. That is more
  // work than going straight to the winners, but it is vector work, and no address depends on the argmax.
  template <int kDepth, class Bins>
  ROIOPS_INLINE void add_gradient(const VectorView<W, kDepth>& view, const Part& part, Bins bins) const {
    using View = VectorView<W, kDepth>;
    const Span* spans = spans_of(part);
    const Level level = p_.levels[part.roi.level];
    const Winners<View> argmax(*this, part);
    for (int y = part.bin_rows.begin; y < part.bin_rows.end; ++y) {
      const Span rows = spans[y].within(view.rows);
      if (rows.empty()) {
        bins.skip(bins_x_);
        continue;
      }
      for (int x = 0; x < bins_x_; ++x, bins.next()) {
        Index winners[kDepth] = {};
        Vector<W> grad[kDepth];
        argmax.for_each(y * bins_x_ + x, [&](int v, auto* entries, int present) {
          using Entries = Lanes<std::decay_t<decltype(*entries)>, W>;
          winners[v] = convert<Index>(present >= kLanes<W> ? load_bits<Entries>(entries)
                                                           : load_first<Entries>(entries, present));
        });
        ROIOPS_EACH_VECTOR(v) grad[v] = bins.get(v);
        const Span columns = spans[bins_y_ + x];
        for (int column = columns.begin; column < columns.end; ++column) {
          W* cell = view.at(rows.begin, column);
          Unsigned index = cell_of(level, rows.begin, column);
          for (int row = rows.begin; row < rows.end; ++row, cell += view.row_stride, index += level.width) {
            ROIOPS_EACH_VECTOR(v)
            view.write(cell, v, view.read(cell, v) + (winners[v] == index ? grad[v] : Vector<W>{}));
          }
        }
      }
    }
  }

  template <class T>
  ROIOPS_INLINE void add_gradient(const PlaneView<W>& view, const Part& part, PlaneBins<T> bins) const {
    scatter(view, part.roi.roi, part.roi.level, part.channels.begin, bins);
  }

  template <bool kBackward, class T>
  ROIOPS_INLINE bool shortcut(const Roi<W>& roi, int64_t index, PlaneView<T> view, PlaneBins<T> bins) const {
    if constexpr (kBackward) {
      for (int channel = 0; channel < channels_; ++channel, bins.skip(bins.channel_stride)) {
        scatter(view, index, roi.level, channel, bins);
        view.origin -= view.channel_stride;
      }
      return true;
    } else {
      return argmax_.data ? scan_few_bins<true>(roi, index, view, bins)
                          : scan_few_bins<false>(roi, index, view, bins);
    }
  }

 private:
  using Unsigned = std::make_unsigned_t<Integer<W>>;
  using Index = Lanes<Unsigned, W>;

  // Where the argmax keeps the winners of a part's vectors.
  template <class View>
  struct Winners {
    char* firsts[View::kDepth];
    int64_t steps[View::kDepth], next_roi;
    int channels;
    bool narrow;

    ROIOPS_INLINE Winners(const MaxOfBin& op, const Part& part)
        : firsts{}, steps{}, channels(op.argmax_.data ? part.channels.size() : 0), narrow(op.argmax_.narrow) {
      const int bins = op.bins_y_ * op.bins_x_, bytes = op.argmax_.entry_bytes();
      next_roi = int64_t{op.channels_} * bins * bytes;
      ROIOPS_EACH_VECTOR(v) {
        if (v * View::kWidth >= channels) break;
        const ArgmaxRun run =
            argmax_run(part.roi.roi, part.channels.begin + v * View::kWidth, op.channels_, bins);
        firsts[v] = op.argmax_.at(run.first), steps[v] = run.step * bytes;
      }
    }

    // Calls body(v, entries, present) for each vector that holds channels, and fetches the next RoI's
    // meanwhile.
    template <class Body>
    ROIOPS_INLINE void for_each(int64_t bin, Body body) const {
      const auto visit = [&](auto entry, auto whole) __attribute__((always_inline)) {
        ROIOPS_EACH_VECTOR(v) {
          if (!whole.value && v * View::kWidth >= channels) break;
          char* place = firsts[v] + bin * (whole.value ? int64_t{kArgmaxGroup * sizeof entry} : steps[v]);
          if (v * View::kWidth % kArgmaxGroup == 0) __builtin_prefetch(place + next_roi);
          body(v, reinterpret_cast<decltype(entry)*>(place),
               whole.value ? View::kWidth : channels - v * View::kWidth);
        }
      };
      constexpr int kChannels = View::kDepth * View::kWidth;
      if (kChannels >= kArgmaxGroup && channels == kChannels)
        return narrow ? visit(uint16_t{}, std::true_type{}) : visit(uint32_t{}, std::true_type{});
      narrow ? visit(uint16_t{}, std::false_type{}) : visit(uint32_t{}, std::false_type{});
    }
  };

  ROIOPS_INLINE static const Span* spans_of(const Part& part) {
    return reinterpret_cast<const Span*>(part.record);
  }

  ROIOPS_INLINE static Unsigned cell_of(const Level& level, uint32_t y, uint32_t x) {
    return level.first_cell + y * level.width + x;
  }

  template <class Body>
  ROIOPS_INLINE void with_entries(Body body) const {
    argmax_.narrow ? body(static_cast<uint16_t*>(argmax_.data)) : body(static_cast<uint32_t*>(argmax_.data));
  }

  // Scans a cell at a time. Gives up unless the bins are few and small, and if it may have met a NaN.
  template <bool kRecord, class T>
  ROIOPS_INLINE bool scan_few_bins(const Roi<W>& roi, int64_t index, const PlaneView<T>& view,
                                   PlaneBins<T> bins) const {
    constexpr int kMost = 16;
    const int count = bins_y_ * bins_x_;
    if (count > kMost || (roi.box.x2 - roi.box.x1 + 1) * (roi.box.y2 - roi.box.y1 + 1) > 64 + 8 * count)
      return false;
    const Level& level = p_.levels[roi.level];
    Span spans[kMost + 1], *columns = spans + bins_y_;
    const auto cut = [](const PoolAxis<W>& axis, Span* out) {
      if (axis.bins == 1)
        return void(*out =
                        PoolAxis<W>{axis.first, axis.last, 1, axis.size}.cells({0, 1}));  // divides nothing
      for (int bin = 0; bin < axis.bins; ++bin) out[bin] = axis.cells({bin, bin + 1});
    };
    cut(pool_axis(roi.box.y1, roi.box.y2, bins_y_, level.height), spans);
    cut(pool_axis(roi.box.x1, roi.box.x2, bins_x_, level.width), columns);
    W probe = 0;
    for (int channel = 0; channel < channels_; ++channel) {
      ArgmaxRun run = argmax_run(index, channel, channels_, count);
      for (int y = 0; y < bins_y_; ++y) {
        for (int x = 0; x < bins_x_; ++x, bins.next(), run.first += run.step) {
          const Window bin{spans[y], columns[x]};
          W best = 0;
          uint32_t winner = kNoCell;
          if (!bin.empty()) {
            const T* row = view.at(bin.y.begin, bin.x.begin) + channel * view.channel_stride;
            uint32_t first = winner = cell_of(level, bin.y.begin, bin.x.begin);
            best = -INFINITY;
            // Two columns at a time, of which the second may be the first again.
            for (int left = bin.y.size(); left > 0; --left, row += view.row_stride, first += level.width) {
              for (int column = 0, last = bin.x.size() - 1; column <= last; column += 2) {
                const int other = lesser(column + 1, last);
                const W a = widen(row[column * view.column_stride]),
                        b = widen(row[other * view.column_stride]);
                const W larger = greater(a, b);
                if constexpr (kRecord)
                  winner = greater(winner, (first + column + (b > a)) & -uint32_t{larger > best});
                best = greater(best, larger), probe += a + b;
              }
            }
          }
          bins.set(0, best);
          if constexpr (kRecord) with_entries([&](auto* entries) { entries[run.first] = winner; });
        }
      }
    }
    return probe == probe;
  }

  // Adds the gradient of each bin of one channel to its winner. The view's rows follow each other in memory.
  template <class T>
  ROIOPS_INLINE void scatter(const PlaneView<W>& view, int64_t roi, int level_index, int channel,
                             PlaneBins<T> bins) const {
    const Level& level = p_.levels[level_index];
    const uint32_t first = cell_of(level, view.rows.begin, 0),
                   count = uint32_t{1} * view.rows.size() * level.width;
    const int bin_count = bins_y_ * bins_x_;
    const ArgmaxRun run = argmax_run(roi, channel, channels_, bin_count);
    W* cells = view.at(view.rows.begin, 0);
    with_entries([&](const auto* entries) {
      for (int64_t bin = 0; bin < bin_count; ++bin, bins.next()) {
        const uint32_t cell = entries[run.first + bin * run.step] - first;
        if (cell < count) cells[cell * view.column_stride] += bins.get(0);
      }
    });
  }

  template <bool kRecord, class View, class Bins>
  ROIOPS_INLINE void scan(const View& view, const Part& part, Bins bins) const {
    const Span* spans = spans_of(part);
    const Level level = p_.levels[part.roi.level];
    const Winners<View> argmax(*this, part);
    for (int y = part.bin_rows.begin; y < part.bin_rows.end; ++y) {
      const Span rows = spans[y];
      for (int x = 0; x < bins_x_; ++x, bins.next()) {
        const Span columns = spans[bins_y_ + x];
        Vector<W> best[View::kDepth];
        Index winners[View::kDepth];
        if (__builtin_expect(rows.empty() || columns.empty(), false)) {
          ROIOPS_EACH_VECTOR(v) best[v] = Vector<W>{}, winners[v] = splat<Index>(Unsigned{kNoCell});
        } else {
          const auto* cells = view.at(rows.begin, columns.begin);
          Unsigned first = cell_of(level, rows.begin, columns.begin);
          const auto offer = [&](int column) __attribute__((always_inline)) {
            const Index index = splat<Index>(first + column);
            const auto* cell = opaque(cells + column * view.column_stride);
            ROIOPS_EACH_VECTOR(v) {
              const Vector<W> value = view.read(cell, v);
              if constexpr (!View::kFinite) {
                const auto wins = beats(value, best[v]);
                winners[v] = wins ? index : winners[v];
                best[v] = wins ? value : best[v];
              } else {
                const Vector<W> larger = greater(best[v], value);
                winners[v] = larger == best[v] ? winners[v] : index;
                best[v] = larger;
              }
            }
          };
          ROIOPS_EACH_VECTOR(v) best[v] = view.read(cells, v), winners[v] = splat<Index>(first);
          for (int row = rows.begin, column = 1; row < rows.end; ++row, column = 0) {
            for (; column < columns.size(); ++column) offer(column);
            cells += view.row_stride, first += level.width;
          }
        }
        ROIOPS_EACH_VECTOR(v) bins.set(v, best[v]);
        if constexpr (kRecord) {
          argmax.for_each(y * bins_x_ + x, [&](int v, auto* entries, int present) {
            const auto packed = convert<Lanes<std::decay_t<decltype(*entries)>, W>>(winners[v]);
            present >= kLanes<W> ? void(memcpy(entries, &packed, sizeof packed))
                                 : store_first(entries, packed, present);
          });
        }
      }
    }
  }

  const Pooling& p_;
  Argmax argmax_;
  int bins_y_, bins_x_, channels_;
  bool backward_;
};

extern const PoolingKernels kRoiPool = kPoolingKernels<MaxOfBin>;

}  // namespace roiops::cpu::ROIOPS_ISA
