// The mean of a rotated bin's samples, and its gradient. It is not separable, so a RoI's record lists, for
// each bin, the cells that its samples touch, with one weight each. Threads share out that listing, and all
// channel blocks use the lists. Past 64 MB of records, or with up to four channels, a RoI's lists are made
// afresh where they are used. Of a huge box, only the samples near the map are taken.
#include "cpu/pooling/simd/pooling.h"
#include "cpu/pooling/simd/rotated_taps.h"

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

  // It only leaves room for the taps, which `complete` lists.
  ROIOPS_INLINE size_t describe(const RotatedRoi<W>& roi, Footprint& footprint, Scratch& records) const {
    const RotatedGrid<W> grid = rotated_grid(p_, roi, ratio_);
    const size_t at = footprint.record;
    footprint.window = grid.reach({{0, p_.bins_y}, {0, bins_x_}});
    const float bins = p_.bins_y * bins_x_, samples = float(grid.v.samples) * grid.u.samples;
    const auto with_rim = [](const RotatedAxis<W>& axis) {
      return fabsf(float(axis.bin_size - axis.spacing)) + 3;
    };
    const float most = bins * lesser(4 * samples, with_rim(grid.v) * with_rim(grid.u));
    const float taps = lesser(0.7f * most, 4 * bins + footprint.window.cells());
    footprint.vector_cost = taps + 8 * bins;
    footprint.plane_cost = 1.5f * taps + 8 * bins;
    const bool keeps = merges() && !footprint.window.empty() &&
                       TapLister<W>(grid, bins_x_, merges(), records).takes_rows_of_bins() &&
                       at + most * sizeof(Tap) < kMostRecordBytes;
    const int room = keeps ? most : 0;
    const size_t end = at + (keeps ? taps_offset() + (room * sizeof(Tap) + 7) / 8 * 8 : sizeof(Record));
    *reinterpret_cast<Record*>(records.hold<char>(end, at) + at) = {grid, room, 0};
    return end;
  }

  static void complete(const PoolingCall& call, char* bytes, Scratch& memory) {
    Record& record = *reinterpret_cast<Record*>(bytes);
    if (record.room == 0) return;
    const MeanOfRotatedBin op(call);
    TapLister<W> lister(record.grid, op.bins_x_, op.merges(), memory);
    int* starts = reinterpret_cast<int*>(&record + 1);
    Tap* taps = reinterpret_cast<Tap*>(bytes + op.taps_offset());
    for (int count = 0; record.listed_rows < op.p_.bins_y; ++record.listed_rows, starts += op.bins_x_) {
      const RotatedTaps<W> row = lister.row_of_bins(record.listed_rows);
      const int more = row.starts[op.bins_x_];
      if (count + more > record.room) return;
      for (int x = 0; x <= op.bins_x_; ++x) starts[x] = count + row.starts[x];
      memcpy(taps + count, row.taps, more * sizeof(Tap));
      count += more;
    }
  }

  ROIOPS_INLINE void skip(int64_t) const {}

  template <bool kBackward, class View, class Bins>
  ROIOPS_INLINE bool shortcut(const RotatedRoi<W>&, int64_t, const View&, const Bins&) const {
    return false;
  }

  template <class View, class Bins>
  ROIOPS_INLINE void pool(const View& view, const Part& part, Bins bins) const {
    each_bin<false>(view, part, bins);
  }

  template <class View, class Bins>
  ROIOPS_INLINE void add_gradient(const View& view, const Part& part, Bins bins) const {
    each_bin<true>(view, part, bins);
  }

 private:
  using Tap = RotatedTap<W>;
  static constexpr float kMostRecordBytes = 64 << 20;

  // If it has room for taps, then RotatedTaps::starts for all bins follows it, and then the taps.
  struct alignas(8) Record {
    RotatedGrid<W> grid;
    int room, listed_rows;
  };

  // Whether there are channels enough to repay merging taps and keeping them.
  ROIOPS_INLINE bool merges() const { return p_.channels > kPlanesAtOnce; }

  ROIOPS_INLINE size_t taps_offset() const {
    return sizeof(Record) + (p_.bins_y * bins_x_ / 2 + 1) * size_t{8};
  }

  __attribute__((noinline)) static Span rows_reached(const Record& record, int bin_y, int bins_x) {
    return record.grid.reach({{bin_y, bin_y + 1}, {0, bins_x}}).y;
  }

  __attribute__((noinline)) static Span rows_of_samples(const Record& record, int bin_y) {
    return record.grid.rows_near(bin_y, record.grid.whole_map());
  }

  template <bool kBackward, class View, class Bins>
  ROIOPS_INLINE void each_bin(const View& view, const Part& part, Bins& bins) const {
    using Value = typename View::Value;
    const Record& record = *reinterpret_cast<const Record*>(part.record);
    const RotatedTaps<W> kept{reinterpret_cast<const int*>(&record + 1),
                              reinterpret_cast<const Tap*>(part.record + taps_offset())};
    const Span rows = part.roi.window.y;
    const bool cut = kBackward && rows.within(view.rows).size() < rows.size();
    TapLister<W> lister(record.grid, bins_x_, merges(), part.line);
    for (int y = part.bin_rows.begin; y < part.bin_rows.end; ++y) {
      const bool misses = rows.empty() || (cut && rows_reached(record, y, bins_x_).within(view.rows).empty());
      if (!misses && (y < record.listed_rows || lister.takes_rows_of_bins())) {
        const RotatedTaps<W> row = y < record.listed_rows
                                       ? RotatedTaps<W>{kept.starts + y * bins_x_, kept.taps}
                                       : lister.row_of_bins(y);
        for (int x = 0; x < bins_x_; ++x, bins.next()) {
          Value values[View::kDepth];
          ROIOPS_EACH_VECTOR(v) values[v] = kBackward ? bins.get(v) : Value{};
          blend<kBackward>(view, row, x, values);
          if constexpr (!kBackward) ROIOPS_EACH_VECTOR(v) bins.set(v, values[v]);
        }
        continue;
      }
      // A sum for each row of samples keeps the total of very many accurate.
      const Span near = misses ? Span{} : rows_of_samples(record, y);
      for (int x = 0; x < bins_x_; ++x, bins.next()) {
        Value totals[View::kDepth] = {};
        for (int row = near.begin; row < near.end; ++row) {
          const RotatedTaps<W> taps = lister.row_of_samples(y, row, x);
          Value values[View::kDepth];
          ROIOPS_EACH_VECTOR(v) values[v] = kBackward ? bins.get(v) : Value{};
          blend<kBackward>(view, taps, 0, values);
          ROIOPS_EACH_VECTOR(v) totals[v] += values[v];
        }
        if constexpr (!kBackward) ROIOPS_EACH_VECTOR(v) bins.set(v, totals[v]);
      }
    }
  }

  // Adds one bin's cells to `values`, or `values` to them.
  template <bool kBackward, class View, class Value>
  ROIOPS_INLINE static void blend(const View& view, RotatedTaps<W> row, int bin, Value* values) {
    for (const Tap *tap = row.taps + row.starts[bin], *end = row.taps + row.starts[bin + 1]; tap != end;
         ++tap) {
      if (kBackward && unsigned(tap->y - view.rows.begin) >= unsigned(view.rows.size())) continue;
      auto* cell = opaque(view.at(tap->y, tap->x));
      const W weight = tap->weight;
      ROIOPS_EACH_VECTOR(v) {
        if constexpr (kBackward) {
          view.write(cell, v, view.read(cell, v) + weight * values[v]);
        } else {
          values[v] += weight * view.read(cell, v);
        }
      }
    }
  }

  const Pooling& p_;
  int ratio_, bins_x_;
};

namespace {

void complete(const PoolingCall& call, char* record, Scratch& memory) {
  with_work_type(call.problem.dtype,
                 [&](auto zero) { MeanOfRotatedBin<decltype(zero)>::complete(call, record, memory); });
}

}  // namespace

extern const PoolingKernels kRoiAlignRotated = kPoolingKernels<MeanOfRotatedBin, complete>;

}  // namespace roiops::cpu::ROIOPS_ISA
