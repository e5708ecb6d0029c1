// Brings the points of attention and of convolution into batches, and their gradients back.
//
// Attention goes one head at a time. In `value` a head's cells lie far apart and compete for a few cache
// sets, so a task with many queries first copies them together, and adds up their gradient in the same way.
#include "cpu/deformable/sampling_tasks.h"
#include "cpu/deformable/simd/points.h"
#include "cpu/note_path.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

constexpr int kBatchPoints = 64;
constexpr int kCopyMinPointsPerCell = 2;
constexpr int kPrefetchQueries = 8;

// Copies `count` numbers. If `kPadded`, it may write up to a vector more.
template <bool kPadded = false, class From, class To>
ROIOPS_INLINE void convert_row(const From* from, To* to, int count) {
  for (int i = 0; i < count; i += kLanes<Work<To>>) {
    const auto values = load_up_to(from + i, count - i);
    kPadded ? store(to + i, values) : store_up_to(to + i, values, count - i);
  }
}

template <class E>
ROIOPS_INLINE void prefetch(const E* row, int count) {
  for (int i = 0; i < count; i += 64 / sizeof(E)) __builtin_prefetch(row + i);
}

// `rows` runs of `count` values, `stride` apart.
struct Runs {
  int64_t first, stride;
  int rows, count;
};

template <class T>
__attribute__((noinline)) void read_runs(const PointValues& values, Runs runs, Work<T>* to) {
  const auto read = [&](auto* from) {
    for (from += runs.first; runs.rows > 0; --runs.rows, from += runs.stride, to += runs.count) {
      prefetch(from + kPrefetchQueries * runs.stride, runs.count);
      convert_row<true>(from, to, runs.count);
    }
  };
  values.wide ? read(static_cast<const Work<T>*>(values.data)) : read(static_cast<const T*>(values.data));
}

template <class T>
__attribute__((noinline)) void write_runs(const PointValues& values, Runs runs, const Work<T>* from) {
  const auto write = [&](auto* to) {
    for (to += runs.first; runs.rows > 0; --runs.rows, to += runs.stride, from += runs.count) {
      prefetch(to + kPrefetchQueries * runs.stride, runs.count);
      convert_row(from, to, runs.count);
    }
  };
  values.wide ? write(static_cast<Work<T>*>(values.grad)) : write(static_cast<T*>(values.grad));
}

template <class From, class To>
__attribute__((noinline)) void convert_rows(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                                            int rows, int count) {
  for (; rows > 0; --rows, from += from_stride, to += to_stride) {
    prefetch(from + 16 * from_stride, count), prefetch(to + 16 * to_stride, count);
    convert_row(from, to, count);
  }
}

template <class W>
__attribute__((noinline)) void clear_rows(W* to, int64_t stride, int rows, int count) {
  if (stride == count) return void(memset(to, 0, sizeof(W) * rows * count));
  for (; rows > 0; --rows, to += stride) {
    for (int i = 0; i < count; i += kLanes<W>) store_up_to(to + i, Vector<W>{}, count - i);
  }
}

template <class T>
Cells<const T> head_of(const Sampled& p, const SamplingTask& task, const char* zeros) {
  const T* const first =
      static_cast<const T*>(p.value) + task.image * p.image_stride + task.head * p.head_stride;
  return {first, p.cell_stride, reinterpret_cast<const T*>(zeros)};
}

// Where a query's channels are in `out`, or a cell's in `grad_value`, if each image has `count` of those.
ROIOPS_INLINE int64_t row_at(const Sampled& p, const SamplingTask& task, int64_t count, int64_t index) {
  return ((task.image * count + index) * p.heads + task.head) * p.channels + task.first_channel;
}

template <class T>
void attend(const Attention& p, const SamplingTask& task, SamplingMemory& memory) {
  using W = Work<T>;
  using V = Vector<W>;
  const AttentionLevel &first = p.levels[task.first_level], &last = p.levels[task.end_level - 1];
  const int each = last.first_point + last.points - first.first_point;
  const int batch = greater(kBatchPoints / greater(each, 1), 1), channels = p.channels;
  const int64_t stride = int64_t{p.heads} * channels;
  Points<W> points(memory.points, batch * each, channels);
  for (int query = 0, i = 0; query < batch; ++query) {
    for (const AttentionLevel* level = &first; level <= &last; ++level) {
      for (int point = 0; point < level->points; ++point, ++i) {
        points.height[i] = W(level->height), points.width[i] = W(level->width);
        points.first_cell[i] = level->first_cell;
      }
    }
  }

  const int begin = task.first_level == 0 ? 0 : first.first_cell;
  const int end = task.end_level == p.level_count ? p.cells : p.levels[task.end_level].first_cell;
  const bool crowded =
      (task.end_query - task.first_query) * each >= int64_t{kCopyMinPointsPerCell} * (end - begin);
  Cells<const T> map = head_of<T>(p, task, points.spare);
  if (crowded && p.cell_stride != channels && (task.of_points || !task.of_value)) {
    note_path("attention copies a head");
    T* const copy = memory.map.hold<T>(size_t(p.cells) * channels);
    const bool whole = end - begin == p.cells;
    if (!whole || memory.copied != map.first) {
      convert_rows(map.at(begin), map.stride, copy + int64_t{begin} * channels, channels, end - begin,
                   channels);
    }
    memory.copied = whole ? map.first : nullptr;
    map.first = copy, map.stride = channels;
  }
  T* const grad_value = task.of_value ? static_cast<T*>(p.grad_value) + row_at(p, task, p.cells, 0) : nullptr;
  const bool in_place = std::is_same_v<T, W> && !crowded;
  Cells<W> sums{};
  if (task.of_value) {
    W* const spare = memory.sums.hold<W>((in_place ? 1 : p.cells + size_t{1}) * channels);
    sums = in_place ? Cells<W>{reinterpret_cast<W*>(grad_value), stride, spare}
                    : Cells<W>{spare + channels, channels, spare};
    clear_rows(spare, channels, 1, channels);
    clear_rows(sums.at(begin), sums.stride, end - begin, channels);
  }

  for (int64_t query = task.first_query; query < task.end_query; query += batch) {
    const int queries = int(lesser<int64_t>(batch, task.end_query - query)), count = queries * each;
    const int64_t point =
        ((task.image * p.queries + query) * p.heads + task.head) * p.points + first.first_point;
    const Runs weights{point, int64_t{p.heads} * p.points, queries, each};
    const Runs locations{2 * point, 2 * weights.stride, queries, 2 * each};
    read_runs<T>(p.locations, locations, points.pairs);
    read_runs<T>(p.weights, weights, points.weight);
    for (int i = 0; i < count; i += kLanes<W>) {
      const V low = load(points.pairs + 2 * i), high = load(points.pairs + 2 * i + kLanes<W>);
      const auto position = [&](V location, V size) {
        return p.discrete ? discrete_position(location, size) : attention_position(location, size);
      };
      store(points.x + i, position(every_other<W, 0>(low, high), load(points.width + i)));
      store(points.y + i, position(every_other<W, 1>(low, high), load(points.height + i)));
    }
    points.locate(queries, each, false, p.discrete);
    T* const rows = static_cast<T*>(p.out) + row_at(p, task, p.queries, query);
    for (int i = 0; i < queries; ++i) prefetch(rows + (i + kPrefetchQueries) * stride, channels);
    if (!task.of_value && !task.of_points) points.gather(map, channels, rows, stride);
    if (task.of_value) points.scatter(sums, channels, rows, stride);
    if (task.of_points) {
      points.differentiate(map, channels, rows, stride);
      for (int i = 0; i < count; i += kLanes<W>) {
        constexpr auto kEach = std::make_integer_sequence<int, kLanes<W>>{};
        const V x = load(points.x + i) * load(points.width + i),
                y = load(points.y + i) * load(points.height + i);
        store(points.pairs + 2 * i, interleave<W, kLanes<W>, 1, false>(x, y, kEach));
        store(points.pairs + 2 * i + kLanes<W>, interleave<W, kLanes<W>, 1, true>(x, y, kEach));
      }
      write_runs<T>(p.locations, locations, points.pairs);
      write_runs<T>(p.weights, weights, points.weight);
    }
  }
  if (task.of_value && !in_place) {
    convert_rows(sums.at(begin), sums.stride, grad_value + begin * stride, stride, end - begin, channels);
  }
}

// Calls body(point in the batch, output pixel, channel of the mask, row, column) for some queries. The row
// and column are where the tap lies without its offset.
template <class Body>
ROIOPS_INLINE void each_tap(const Convolution& p, int head, int64_t query, int count, Body body) {
  int pixel = p.first_pixel + int(query / p.taps()), tap = int(query % p.taps());
  int row = pixel / p.x.output_size, column = pixel % p.x.output_size, down = tap / p.x.kernel,
      across = tap % p.x.kernel;
  for (int i = 0; i < count; ++i) {
    body(i, pixel, int64_t{head} * p.taps() + down * p.x.kernel + across, p.y.origin(row, down),
         p.x.origin(column, across));
    if (++across < p.x.kernel) continue;
    if (across = 0; ++down < p.y.kernel) continue;
    if (down = 0, ++pixel; ++column == p.x.output_size) column = 0, ++row;
  }
}

template <class T>
void convolve(const Convolution& p, const SamplingTask& task, SamplingMemory& memory) {
  using W = Work<T>;
  const int channels = task.end_channel - task.first_channel;
  const int batch = clamp(8192 / channels, kLanes<W>, kBatchPoints);  // its rows of `out` stay in cache
  const int64_t stride = int64_t{p.heads} * p.channels;
  Points<W> points(memory.points, batch, channels);
  for (int i = 0; i < batch; ++i)
    points.height[i] = W(p.y.size), points.width[i] = W(p.x.size), points.weight[i] = 1;
  const Cells<const T> map = head_of<T>(p, task, points.spare);
  Cells<W> sums{};
  if (task.of_value) {
    sums = {static_cast<W*>(p.grad_value) + row_at(p, task, p.cells, 0), stride,
            memory.sums.hold<W>(channels)};
    clear_rows(sums.spare, channels, 1, channels);
    if (!p.accumulate) clear_rows(sums.first, stride, p.cells, channels);
  }
  const auto read = [&](const PixelValues& values, int64_t channel, int pixel) {
    return values.read<T>(task.image * values.image_stride + channel * values.channel_stride +
                          pixel * values.pixel_stride);
  };
  const int64_t pixels = int64_t{p.y.output_size} * p.x.output_size,
                earlier = int64_t{task.image} * p.heads * p.taps();
  const bool forward = !task.of_value && !task.of_points;
  for (int64_t query = task.first_query; query < task.end_query; query += batch) {
    const int count = int(lesser<int64_t>(batch, task.end_query - query));
    each_tap(p, task.head, query, count, [&](int i, int pixel, int64_t channel, int row, int column) {
      points.y[i] = W(row) + read(p.offset, 2 * channel, pixel);
      points.x[i] = W(column) + read(p.offset, 2 * channel + 1, pixel);
      points.weight[i] = p.mask.data ? read(p.mask, channel, pixel) : 1;
    });
    points.locate(count, 1, !forward && p.slope_at_edge, false);
    T* const rows = static_cast<T*>(p.out) + row_at(p, task, p.queries, query);
    if (forward) points.gather(map, channels, rows, stride);
    if (task.of_value) points.scatter(sums, channels, rows, stride);
    if (!task.of_points) continue;
    points.differentiate(map, channels, rows, stride);
    each_tap(p, task.head, query, count, [&](int i, int pixel, int64_t channel, int, int) {
      p.offset.write_grad<T>(2 * (earlier + channel) * pixels + pixel, points.y[i]);
      p.offset.write_grad<T>((2 * (earlier + channel) + 1) * pixels + pixel, points.x[i]);
      if (p.mask.grad) p.mask.write_grad<T>((earlier + channel) * pixels + pixel, points.weight[i]);
    });
  }
}

// Moves a square of a vector's width through registers. Its edges may be cut. The rows are too many streams
// for the processor's prefetcher, so it asks for a later part of each.
template <class From, class To>
ROIOPS_INLINE void transpose_square(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                                    int rows, int columns) {
  using W = Work<To>;
  Vector<W> square[kLanes<W>];
#pragma GCC unroll 1
  for (int i = 0; i < kLanes<W>; ++i, from += from_stride) {
    __builtin_prefetch(from + kTransposeBand, 0, 2);
    square[i] = i < rows ? load_up_to(from, columns) : Vector<W>{};
  }
  transpose<W>(square);
  const int written = lesser(columns, kLanes<W>);
#pragma GCC unroll 1
  for (int i = 0; i < written; ++i, to += to_stride) {
    __builtin_prefetch(to + 2 * kLanes<W>, 1);
    store_up_to(to, square[i], rows);
  }
}

template <class From, class To>
void transpose_rows(const Transposition& p, int64_t matrix, int first, int end) {
  constexpr int kSide = kLanes<Work<To>>;
  const From* const from = static_cast<const From*>(p.from) + matrix * p.rows * p.columns;
  To* const to = static_cast<To*>(p.to) + matrix * p.columns * p.to_stride;
  for (int64_t row = 0; row < p.rows; row += kSide) {
    for (int64_t column = first; column < end; column += kSide) {
      transpose_square(from + row * p.columns + column, p.columns, to + column * p.to_stride + row,
                       p.to_stride, int(p.rows - row), int(end - column));
    }
  }
}

}  // namespace

extern const SamplingKernels kSampling{
    [](const Attention& p, const SamplingTask& task, SamplingMemory& memory) {
      with_element_type(p.dtype, [&](auto zero) { attend<decltype(zero)>(p, task, memory); });
    },
    [](const Convolution& p, const SamplingTask& task, SamplingMemory& memory) {
      with_element_type(p.dtype, [&](auto zero) { convolve<decltype(zero)>(p, task, memory); });
    },
    [](const Transposition& p, int64_t matrix, int first, int end) {
      with_element_type(p.from_dtype, [&](auto from) {
        with_element_type(p.to_dtype, [&](auto to) {
          using From = decltype(from);
          using To = decltype(to);
          if constexpr (std::is_same_v<Work<From>, Work<To>>) transpose_rows<From, To>(p, matrix, first, end);
        });
      });
    }};

}  // namespace roiops::cpu::ROIOPS_ISA
