// Position-sensitive pooling and its gradient. Either op is a separable weighted sum, whose weights all
// output channels share. A bin is only a few cells wide, so lanes run along 16 bytes of a row, and several
// channels are summed side by side.
#include "cpu/pooling/ps_roi_tasks.h"
#include "cpu/pooling/simd/views.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

template <class W>
constexpr int kChunk = 16 / sizeof(W);

// The weights of kWidth neighbouring cells. A cell of weight 0 counts for nothing, whatever it holds.
template <class W, int kWidth>
struct Tap {
  int cell;
  W weights[kWidth];
};

// One bin along one axis. The tables hold one for each row and then each column of bins, for each RoI.
template <class W>
struct Run {
  size_t at;  // of its first tap, in bytes
  int count;
  W divisor;  // NaN for a RoI that is not finite
};

// Calls body(element, width), where `width` is that of the taps across. It sets the order of the forward
// pass's sums, so there it does not depend on the strides.
template <class Body>
ROIOPS_INLINE void with_taps(const PsCall& call, Body body) {
  const Pooling& p = call.problem;
  with_element_type(p.dtype, [&](auto zero) {
    constexpr int kWidth = kChunk<Work<decltype(zero)>>;
    const bool wide = p.levels[0].width >= kWidth && (p.levels[0].column_stride == 1 || !call.backward);
    wide ? body(zero, Constant<kWidth>{}) : body(zero, Constant<1>{});
  });
}

template <int kWidth, class W>
ROIOPS_INLINE Run<W> add_run(const PsPoolAxis<W>& axis, int bin, Scratch& memory, size_t at) {
  const Span cells = axis.cells({bin, bin + 1});
  const int count = ceil_div(cells.size(), kWidth);
  auto* taps =
      reinterpret_cast<Tap<W, kWidth>*>(memory.hold<char>(at + count * sizeof(Tap<W, kWidth>), at) + at);
  for (int first = cells.begin; first < cells.end; first += kWidth, ++taps) {
    const int cell = taps->cell = lesser(first, axis.size - kWidth);
    for (int k = 0; k < kWidth; ++k) taps->weights[k] = (cell + k >= first) & (cell + k < cells.end);
  }
  return {at, count, W(greater(cells.size(), 1))};
}

template <int kWidth, class W>
ROIOPS_INLINE Run<W> add_run(const AlignAxis<W>& axis, int bin, Scratch& memory, size_t at) {
  const Span near = axis.samples_near(bin, {0, axis.size});
  const size_t most = 2 * lesser(near.size(), axis.size) * sizeof(Tap<W, kWidth>);
  auto* taps = reinterpret_cast<Tap<W, kWidth>*>(memory.hold<char>(at + most, at) + at);
  int count = 0, covered = 0;
  // Samples are taken in rising order, so a cell that is not past the last tap is in one of the last two.
  const auto add = [&](int cell, W weight) {
    if (weight == 0) return;
    if (cell >= covered) {
      taps[count++] = {lesser(cell, axis.size - kWidth), {}};
      covered = cell + kWidth;
    }
    Tap<W, kWidth>& tap = taps[count - 1 - (cell < taps[count - 1].cell)];
    tap.weights[cell - tap.cell] += weight;
  };
  for (int index = 0; index < near.size(); ++index) {
    const Sample<W> sample = axis.sample(bin, axis.bin_size < 0 ? near.end - 1 - index : near.begin + index);
    add(sample.low, sample.low_weight), add(sample.high, sample.high_weight);
  }
  return {at, count, 1};
}

template <class W, int kWidth>
__attribute__((flatten)) void describe_as(const PsCall& call, PsTables& tables) {
  const Pooling& p = call.problem;
  const int64_t count = tables.roi_count, lines = p.bins_y + p.bins_x;
  Run<W>* runs = tables.runs.hold<Run<W>>(count * lines);
  tables.taps.hold<Tap<W, kWidth>>(2 * count * lines);  // a guess that saves growing in steps
  size_t end = 0;
  for (int64_t i = 0; i < count; ++i) {
    Run<W>* run = runs + i;
    const auto add_axis = [&](const auto& axis, int bins, auto width) {
      for (int bin = 0; bin < bins; ++bin, run += count) {
        *run = add_run<width.value>(axis, bin, tables.taps, end);
        end += run->count * sizeof(Tap<W, width.value>);
      }
    };
    const auto add_axes = [&](const auto& axes) {
      add_axis(axes.y, p.bins_y, Constant<1>{}), add_axis(axes.x, p.bins_x, Constant<kWidth>{});
    };
    const Roi<W> roi = read_roi<W>(p, tables.rois[i]);
    if (!roi.finite) {
      for (int line = 0; line < lines; ++line) run[line * count] = {0, 0, NAN};
    } else if (call.aligns) {
      add_axes(align_axes(p, roi, ps_sampling(call.ratio)));
    } else {
      add_axes(ps_pool_axes(p, roi));
    }
  }
}

template <class W, int kWidth>
using Chunk = typename VectorOf<W, kWidth>::type;

template <int kWidth, class T>
ROIOPS_INLINE Chunk<Work<T>, kWidth> load_chunk(const T* from) {
  using C = Chunk<Work<T>, kWidth>;
#ifdef __F16C__
  if constexpr (std::is_same_v<T, Half> && kWidth == 4)
    return _mm_cvtph_ps(__m128i{load_bits<long long>(from), 0});
#endif
  if constexpr (std::is_same_v<T, BFloat16>) {
    return (C)(__builtin_convertvector(load_bits<Chunk<uint16_t, kWidth>>(from), Chunk<uint32_t, kWidth>)
               << 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    C values;
    for (int k = 0; k < kWidth; ++k) values[k] = widen(from[k]);
    return values;
  } else {
    return load_bits<C>(from);
  }
}

// One bin of one RoI.
template <class W, int kWidth>
struct Bin {
  const Tap<W, 1>*rows, *rows_end;
  const Tap<W, kWidth>*columns, *columns_end;
  W divisor;
};

// Calls body(planes, bin, first_plane, values, step) for each RoI, and each few of the planes that one bin
// has in the task's channels. Their outputs are `step` apart.
template <int kWidth, int kMostPlanes, class T, class E, class Body>
ROIOPS_INLINE void for_each_value(const Pooling& p, const PsTables& tables, const PsTask& task, int bin,
                                  const PlaneView<E>& view, Body body) {
  using W = Work<T>;
  const int64_t bins = p.bins_y * p.bins_x, roi_stride = bins * p.channels;
  const Run<W>* runs = reinterpret_cast<const Run<W>*>(tables.runs.data());
  const Run<W>* down = runs + bin / p.bins_x * tables.roi_count;
  const Run<W>* across = runs + (p.bins_y + bin % p.bins_x) * tables.roi_count;
  T* const pooled = static_cast<T*>(p.pooled) + task.channels.begin * bins + bin;
  const char* const taps = tables.taps.data();
  const int64_t* const rois = tables.rois;
  const int channels = task.channels.size();
  for (int64_t i = task.first_roi, end = task.end_roi; i < end; ++i) {
    const auto* rows = reinterpret_cast<const Tap<W, 1>*>(taps + down[i].at);
    const auto* columns = reinterpret_cast<const Tap<W, kWidth>*>(taps + across[i].at);
    const Bin<W, kWidth> weights{rows, rows + down[i].count, columns, columns + across[i].count,
                                 down[i].divisor * across[i].divisor};
    T* values = pooled + rois[i] * roi_stride;
    int64_t plane = -view.origin;
    int left = channels;
    const auto take = [&](auto planes) __attribute__((always_inline)) {
      for (; left >= planes.value; left -= planes.value) {
        body(planes, weights, plane, values, bins);
        plane += planes.value * view.channel_stride, values += planes.value * bins;
      }
    };
    if constexpr (kMostPlanes == 8) take(Constant<8>{});
    take(Constant<4>{}), take(Constant<1>{});
  }
}

#define ROIOPS_EACH_PLANE(c) _Pragma("GCC unroll 8") for (int c = 0; c < planes.value; ++c)

// kWhole says whether a tap's cells follow each other in memory, so that one load takes them all.
template <int kWidth, bool kWhole, class T>
__attribute__((flatten, noinline)) void pool_bin(const Pooling& p, const PsTables& tables, const PsTask& task,
                                                 int index, const PlaneView<T> view) {
  using W = Work<T>;
  using C = Chunk<W, kWidth>;
  const auto pool = [&](auto planes, const Bin<W, kWidth>& bin, int64_t plane, T* values, int64_t step) {
    C totals[planes.value] = {};
    for (const auto* column = bin.columns; column != bin.columns_end; ++column) {
      const C weights = load_bits<C>(column->weights);
#pragma GCC unroll 4
      for (int k = 0; k < (kWhole ? 1 : kWidth); ++k) {
        if (!kWhole && weights[k] == 0) continue;
        const T* top = view.data + (plane + (column->cell + k) * (kWhole ? 1 : view.column_stride));
        Chunk<W, kWhole ? kWidth : 1> sums[planes.value] = {};
        for (const auto* row = bin.rows; row != bin.rows_end; ++row) {
          const T* cells = opaque(top + row->cell * view.row_stride);
          ROIOPS_EACH_PLANE(c) {
            sums[c] += row->weights[0] * load_chunk<(kWhole ? kWidth : 1)>(cells + c * view.channel_stride);
          }
        }
        ROIOPS_EACH_PLANE(c) {
          if constexpr (kWhole) {
            totals[c] += weights != 0 ? weights * sums[c] : C{};
          } else {
            totals[c][k] += weights[k] * sums[c][0];
          }
        }
      }
    }
    if constexpr (kWidth == 4 && planes.value == 4) {
      const auto pairs = [](auto a, auto b) {
        using Four = decltype(a);
        return Four{a[0], b[0], a[1], b[1]} + Four{a[2], b[2], a[3], b[3]};
      };
      const C means = pairs(pairs(totals[0], totals[2]), pairs(totals[1], totals[3])) / bin.divisor;
      ROIOPS_EACH_PLANE(c) values[c * step] = narrow<T>(means[c]);
    } else {
      ROIOPS_EACH_PLANE(c) {
        W sum = totals[c][0];
        if constexpr (kWidth == 2) sum += totals[c][1];
        if constexpr (kWidth == 4) sum = (sum + totals[c][2]) + (totals[c][1] + totals[c][3]);
        values[c * step] = narrow<T>(sum / bin.divisor);
      }
    }
  };
  for_each_value<kWidth, 4, T>(p, tables, task, index, view, pool);
}

template <int kWidth, class T>
__attribute__((flatten, noinline)) void add_bin_gradient(const Pooling& p, const PsTables& tables,
                                                         const PsTask& task, int index,
                                                         const PlaneView<Work<T>> view) {
  using W = Work<T>;
  using C = Chunk<W, kWidth>;
  const auto add_gradient = [&](auto planes, const Bin<W, kWidth>& bin, int64_t plane, const T* values,
                                int64_t step) {
    for (const auto* column = bin.columns; column != bin.columns_end; ++column) {
      const int64_t top = plane + column->cell * (kWidth > 1 ? 1 : view.column_stride);
      const C given = load_bits<C>(column->weights), weights = given / bin.divisor;
      C grads[planes.value];
      ROIOPS_EACH_PLANE(c) {
        const C grad = weights * widen(values[c * step]);
        grads[c] = kWidth == 1 ? grad : given != 0 ? grad : C{};
      }
      for (const auto* row = bin.rows; row != bin.rows_end; ++row) {
        W* cells = opaque(view.data + (top + row->cell * view.row_stride));
        const W weight = row->weights[0];
        ROIOPS_EACH_PLANE(c) {
          const C sum = load_bits<C>(cells + c * view.channel_stride) + weight * grads[c];
          memcpy(cells + c * view.channel_stride, &sum, sizeof sum);
        }
      }
    }
  };
  for_each_value<kWidth, 8, T>(p, tables, task, index, view, add_gradient);
}

// The planes of one bin in the task's channels.
template <class T>
ROIOPS_INLINE PlaneView<T> planes_of(const Pooling& p, const PsTask& task, int bin) {
  const Level& map = p.levels[0];
  const int bins = p.bins_y * p.bins_x;
  T* first = plane_of<T>(map, task.image, task.channels.begin * bins + bin);
  return {{first, map.row_stride, map.column_stride, 0, {}}, bins * map.channel_stride};
}

// Calls body(elements, count) for each unbroken run that the task has in some rows of a dense map.
template <class T, class Body>
ROIOPS_INLINE void for_each_run(const Pooling& p, const PsTask& task, Span rows, Body body) {
  const PlaneView<T> view = planes_of<T>(p, task, task.bins.begin);
  const int64_t cells = int64_t{rows.size()} * p.levels[0].width;
  const bool planar = view.column_stride == 1, joined = task.bins.size() == p.bins_y * p.bins_x && !planar;
  const int64_t length = planar ? cells : task.bins.size() * (joined ? task.channels.size() : 1);
  for (int64_t cell = 0; cell < (planar ? cells > 0 : cells); ++cell) {
    T* first = view.at(rows.begin, 0) + cell * view.column_stride;
    for (int c = 0; c < (joined ? 1 : task.channels.size()); ++c)
      body(first + c * view.channel_stride, length);
  }
}

// The rows that a task adds to.
template <class W>
ROIOPS_INLINE Span rows_of(const Pooling& p, const PsTables& tables, const PsTask& task) {
  Span rows{p.levels[0].height, 0};
  for (int y = task.bins.begin / p.bins_x; y <= (task.bins.end - 1) / p.bins_x; ++y) {
    const Run<W>* runs = reinterpret_cast<const Run<W>*>(tables.runs.data()) + y * tables.roi_count;
    for (int64_t i = task.first_roi; i < task.end_roi; ++i) {
      const auto* taps = reinterpret_cast<const Tap<W, 1>*>(tables.taps.data() + runs[i].at);
      if (runs[i].count > 0)
        rows = {lesser(rows.begin, taps->cell), greater(rows.end, taps[runs[i].count - 1].cell + 1)};
    }
  }
  return rows.empty() ? Span{} : rows;
}

void describe(const PsCall& call, PsTables& tables) {
  with_taps(call,
            [&](auto zero, auto width) { describe_as<Work<decltype(zero)>, width.value>(call, tables); });
}

void pool(const PsCall& call, const PsTables& tables, const PsTask& task) {
  const Pooling& p = call.problem;
  with_taps(call, [&](auto zero, auto width) {
    using T = decltype(zero);
    constexpr int kWidth = width.value;
    const auto kernel =
        p.levels[0].column_stride == 1 ? pool_bin<kWidth, (kWidth > 1), T> : pool_bin<kWidth, false, T>;
    for (int bin = task.bins.begin; bin < task.bins.end; ++bin)
      kernel(p, tables, task, bin, planes_of<T>(p, task, bin));
  });
}

// A task on a contiguous map has one bin. A 16-bit gradient is summed in a float32 copy of the rows in reach.
void add_gradient(const PsCall& call, const PsTables& tables, const PsTask& task, Scratch& memory) {
  const Pooling& p = call.problem;
  const Level& map = p.levels[0];
  with_taps(call, [&](auto zero, auto width) {
    using T = decltype(zero);
    using W = Work<T>;
    const auto clear = [&](Span rows) {
      for_each_run<T>(p, task, rows, [](T* out, int64_t count) { memset(out, 0, count * sizeof(T)); });
    };
    if constexpr (std::is_same_v<T, W>) {
      clear({0, map.height});
      for (int bin = task.bins.begin; bin < task.bins.end; ++bin)
        add_bin_gradient<width.value, T>(p, tables, task, bin, planes_of<W>(p, task, bin));
    } else {
      const Span rows = rows_of<W>(p, tables, task);
      clear({0, rows.begin}), clear({rows.end, map.height});
      if (rows.empty()) return;
      const bool planar = map.column_stride == 1;
      const int64_t cells = int64_t{rows.size()} * map.width,
                    planes = task.bins.size() * task.channels.size();
      const int64_t across = planar ? 1 : planes, down = map.width * across;
      W* sums = memory.hold<W>(cells * planes);
      memset(sums, 0, cells * planes * sizeof(W));
      for (int bin = 0; bin < task.bins.size(); ++bin) {
        add_bin_gradient<width.value, T>(
            p, tables, task, task.bins.begin + bin,
            {{sums + bin, down, across, rows.begin * down, {}}, planar ? cells : task.bins.size()});
      }
      for_each_run<T>(p, task, rows, [&](T* out, int64_t count) {
        for (int64_t i = 0; i < count; i += kLanes<W>)
          store_up_to(out + i, load_up_to(sums + i, count - i), count - i);
        sums += count;
      });
    }
  });
}

}  // namespace

extern const PsKernels kPsRoi{describe, pool, add_gradient};

}  // namespace roiops::cpu::ROIOPS_ISA
