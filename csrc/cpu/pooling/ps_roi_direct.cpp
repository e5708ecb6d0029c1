// Position-sensitive pooling without tables of weights, one RoI and one cell at a time.
#include "cpu/parallel.h"
#include "cpu/pooling/pooling.h"
#include "cpu/pooling/ps_roi_tasks.h"

namespace roiops::cpu {
namespace {

// One bin's plane, and the bin's sum or its gradient.
template <class W, bool kBackward>
struct Bin {
  W* plane;
  int64_t row_stride, column_stride;
  W grad;

  // Returns what a cell adds to the sum, or adds the gradient to the cell.
  ROIOPS_INLINE W touch(int y, int x, W weight) const {
    W& cell = plane[y * row_stride + x * column_stride];
    if constexpr (kBackward) cell += weight * grad;
    return kBackward ? 0 : weight * cell;
  }

  // Does the same for a sample. If its later row or column has weight 0, that is not read.
  ROIOPS_INLINE W blend(Sample<W> y, Sample<W> x) const {
    const auto row = [&](int cell, W weight) __attribute__((always_inline)) {
      const W low = touch(cell, x.low, weight * x.low_weight);
      return x.high_weight > 0 ? low + touch(cell, x.high, weight * x.high_weight) : low;
    };
    if (!(y.low_weight > 0 && x.low_weight > 0)) return 0;
    const W low = row(y.low, y.low_weight);
    return y.high_weight > 0 ? low + row(y.high, y.high_weight) : low;
  }
};

// Sets each value of a RoI to mean(bin, y, x), or calls that to spread the value's gradient.
template <class W, bool kBackward, class Mean>
ROIOPS_INLINE void each_value(const Pooling& p, int image, W* values, Mean mean) {
  const Level& map = p.levels[0];
  W* plane = plane_of<W>(map, image, 0);
  for (int channel = 0; channel < p.channels; ++channel) {
    for (int y = 0; y < p.bins_y; ++y) {
      for (int x = 0; x < p.bins_x; ++x, ++values, plane += map.channel_stride) {
        const W value =
            mean(Bin<W, kBackward>{plane, map.row_stride, map.column_stride, kBackward ? *values : 0}, y, x);
        if constexpr (!kBackward) *values = value;
      }
    }
  }
}

template <class W, bool kBackward>
void pool(const Pooling& p, const Roi<W>& roi, W* values, Scratch& memory) {
  const PsPoolAxes<W> axes = ps_pool_axes(p, roi);
  Span *rows = memory.hold<Span>(p.bins_y + p.bins_x), *columns = rows + p.bins_y;
  for (int y = 0; y < p.bins_y; ++y) rows[y] = axes.y.cells({y, y + 1});
  for (int x = 0; x < p.bins_x; ++x) columns[x] = axes.x.cells({x, x + 1});
  each_value<W, kBackward>(p, roi.image, values, [&](Bin<W, kBackward> bin, int y, int x) {
    const Window cells{rows[y], columns[x]};
    const W count = greater(W(cells.y.size()) * W(cells.x.size()), W(1));
    bin.grad /= count;
    W total = 0;
    for (int row = cells.y.begin; row < cells.y.end; ++row) {
      W sum = 0;
      for (int column = cells.x.begin; column < cells.x.end; ++column) sum += bin.touch(row, column, 1);
      total += sum;
    }
    return total / count;
  });
}

// kRatio is 0 unless it is known.
template <class W, bool kBackward, int kRatio>
ROIOPS_INLINE void align(const Pooling& p, const Roi<W>& roi, int ratio, W* values, Scratch& memory,
                         Scratch& more) {
  const AlignAxes<W> axes = align_axes(p, roi, ps_sampling(kRatio ? kRatio : ratio));
  int64_t *starts = more.hold<int64_t>(p.bins_y + p.bins_x + 1), *next = starts, count = 0;
  Sample<W>* samples = memory.hold<Sample<W>>(kRatio * (p.bins_y + p.bins_x));
  const auto list = [&](const AlignAxis<W>& axis, int bins) __attribute__((always_inline)) {
    for (int bin = 0; bin < bins; ++bin) {
      const Span near = axis.samples_near(bin, {0, axis.size});
      if (!kRatio)
        samples = memory.hold<Sample<W>>(count + near.size(), count * sizeof *samples), *next++ = count;
      for (int index = near.begin; index < near.end; ++index) samples[count++] = axis.sample(bin, index);
    }
  };
  list(axes.y, p.bins_y), list(axes.x, p.bins_x);
  *next = count;
  const auto start = [&](int line) { return kRatio ? int64_t{line} * kRatio : starts[line]; };
  each_value<W, kBackward>(p, roi.image, values, [&](Bin<W, kBackward> bin, int y, int x) {
    W total = 0;
    for (int64_t i = start(y); i < start(y + 1); ++i) {
      W sum = 0;
      for (int64_t j = start(p.bins_y + x); j < start(p.bins_y + x + 1); ++j)
        sum += bin.blend(samples[i], samples[j]);
      total += sum;
    }
    return total;
  });
}

template <class W, bool kBackward>
__attribute__((flatten)) void run(const PsCall& call, int64_t begin, int64_t end) {
  const Pooling& p = call.problem;
  const int64_t row = ps_channels(p);
  Scratch memory, more;
  for (int64_t index = begin; index < end; ++index) {
    const Roi<W> roi = read_roi<W>(p, index);
    W* values = static_cast<W*>(p.pooled) + index * row;
    if (!roi.finite) {
      for (int64_t i = 0; !kBackward && i < row; ++i) values[i] = NAN;
    } else if (!call.aligns) {
      pool<W, kBackward>(p, roi, values, memory);
    } else if (call.ratio == 1) {
      align<W, kBackward, 1>(p, roi, 1, values, memory, more);
    } else if (call.ratio == 2) {
      align<W, kBackward, 2>(p, roi, 2, values, memory, more);
    } else {
      align<W, kBackward, 0>(p, roi, call.ratio, values, memory, more);
    }
  }
}

}  // namespace

void ps_roi_directly(const PsCall& call, int threads) {
  const Pooling& p = call.problem;
  check_image_indices(p);
  with_work_type(p.dtype, [&](auto zero) {
    using W = decltype(zero);
    if (call.backward) {
      clear_levels(p, sizeof zero, threads);
      return run<W, true>(call, 0, p.roi_count);
    }
    parallel_ranges(p.roi_count, 20 + 10.0 * ps_channels(p), threads,
                    [&](int64_t begin, int64_t end) { run<W, false>(call, begin, end); });
  });
}

}  // namespace roiops::cpu
