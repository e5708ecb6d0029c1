// The gradient of each first box is a sum over its row of the matrix. A block takes a few rows and goes
// through their columns a stage at a time. Where the rows alone would not fill the GPU, several blocks share
// them, and a second kernel adds up their parts. Every sum has a fixed order.
#include "common/box_iou_rotated.h"
#include "cuda/box_pairs.cuh"

namespace roiops::cuda {
namespace {

// What the kernels need of a kind of box. A gradient has the form of an `Input`.
template <class Scalar>
struct Upright {
  using W = Scalar;
  using Problem = BoxIouGradient;
  using Input = Box<W>;
  using Prepared = Box<W>;

  static __device__ __forceinline__ Prepared prepare(const Input& box) { return proper_or_point(box); }
  static __device__ __forceinline__ Box<W> around(const Prepared& box) { return box; }
  static __device__ __forceinline__ Input gradient(const Problem&, const Prepared& a, const Prepared& b,
                                                   W grad) {
    Box<W> sum{};
    add_iou_gradient(a, b, &grad, sum);
    return sum;
  }
};

template <class Scalar>
struct Rotated {
  using W = Scalar;
  using Problem = RotatedIouGradient;
  using Input = RotatedBox<W>;
  using Prepared = TurnedBox<W>;

  static __device__ __forceinline__ Prepared prepare(const Input& box) { return turned(box); }
  static __device__ __forceinline__ Box<W> around(const Prepared& box) { return bounds(box); }
  static __device__ __forceinline__ Input gradient(const Problem& p, Prepared a, Prepared b, W grad) {
    return overlap_gradient(a, b, p.over, grad);
  }
};

template <class Kind>
constexpr int kFields = sizeof(typename Kind::Input) / sizeof(typename Kind::W);

template <class Kind>
struct Fields {
  typename Kind::W at[kFields<Kind>];
};

// A thread for each row, where it is one pair.
template <class Kind>
__global__ void __launch_bounds__(kPairThreads)
    box_iou_backward_pairs(const __grid_constant__ typename Kind::Problem p) {
  using Input = typename Kind::Input;
  const int64_t row = flat_thread();
  if (row >= p.images * p.rows) return;
  const int64_t image = p.rows == 1 ? row : row / p.rows;
  const Input first = static_cast<const Input*>(p.first)[row],
              second = static_cast<const Input*>(p.second)[image];
  const auto grad = static_cast<const typename Kind::W*>(
      p.grad)[image * p.image_stride + (row - image * p.rows) * p.row_stride];
  const auto a = Kind::prepare(first), b = Kind::prepare(second);
  static_cast<Input*>(p.out)[row] =
      may_overlap(Kind::around(a), Kind::around(b)) ? Kind::gradient(p, a, b, grad) : Input{};
}

// A block has 2^row_bits rows, and as many threads for each as that leaves.
struct Split {
  int row_bits;
  unsigned parts;  // blocks that share a row
  void* sums;      // [images, rows, fields, parts]

  ROIOPS_INLINE unsigned rows() const { return 1u << row_bits; }
  ROIOPS_INLINE unsigned threads_per_row() const { return kPairThreads >> row_bits; }
  ROIOPS_INLINE unsigned stage() const { return lesser<unsigned>(32 * threads_per_row(), kPairThreads); }
  ROIOPS_INLINE int64_t tiles(int64_t all_rows) const { return (all_rows + rows() - 1) >> row_bits; }
};

template <class Kind>
struct Shared {
  AlignedBox<typename Kind::W> around_second[kPairThreads];
  typename Kind::Prepared first[kPairThreads], second[kPairThreads];
  Fields<Kind> sums[kPairThreads];
  Dealer dealer;
};

template <class Kind>
__global__ void __launch_bounds__(kPairThreads)
    box_iou_backward_tiles(const __grid_constant__ typename Kind::Problem p, const Split split) {
  using W = typename Kind::W;
  using Input = typename Kind::Input;
  ROIOPS_SHARED(Shared<Kind>, shared);
  const unsigned tiles = static_cast<unsigned>(split.tiles(p.rows)), tile = blockIdx.x / split.parts;
  const unsigned part = blockIdx.x % split.parts, i = threadIdx.x;
  const int64_t image = tile / tiles, top = int64_t{tile % tiles} << split.row_bits;
  const unsigned rows = static_cast<unsigned>(lesser<int64_t>(split.rows(), p.rows - top));
  const unsigned row = i & (split.rows() - 1), first_column = i >> split.row_bits;
  const Input* others = static_cast<const Input*>(p.second) + image * p.columns;
  const W* grads = static_cast<const W*>(p.grad) + image * p.image_stride + top * p.row_stride;
  if (i < rows) shared.first[i] = Kind::prepare(static_cast<const Input*>(p.first)[image * p.rows + top + i]);

  Fields<Kind> sum{};
  for (int64_t left = part * split.stage(); left < p.columns; left += split.parts * split.stage()) {
    const unsigned columns = static_cast<unsigned>(lesser<int64_t>(split.stage(), p.columns - left));
    if (i < columns) {
      const auto box = Kind::prepare(others[left + i]);
      shared.second[i] = box;
      shared.around_second[i].box = Kind::around(box);
    }
    __syncthreads();
    const uint32_t near = row < rows ? near_ones(Kind::around(shared.first[row]), shared.around_second,
                                                 first_column, split.threads_per_row(), columns)
                                     : 0;
    const auto add = [&](bool has, Pair pair, uint32_t helpers) {
      Fields<Kind> term{};
      if (has) {
        const W grad = grads[pair.row() * p.row_stride + (left + pair.column()) * p.column_stride];
        term = bit_cast<Fields<Kind>>(
            Kind::gradient(p, shared.first[pair.row()], shared.second[pair.column()], grad));
      }
      do {
        each<kFields<Kind>>([&](int f) {
          const W value = __shfl_sync(kAllLanes, term.at[f], __ffs(helpers) - 1);
          if (helpers) sum.at[f] += value;
        });
        helpers &= helpers - 1;
      } while (__any_sync(kAllLanes, helpers));
    };
    shared.dealer.deal(near, {row * Pair::kNextRow + first_column}, split.threads_per_row(), add);
    __syncthreads();
  }

  // A row's threads add up within each warp, and then across the warps.
  for (unsigned bit = split.rows(); bit < kWarp; bit *= 2) {
    each<kFields<Kind>>([&](int f) { sum.at[f] += __shfl_xor_sync(kAllLanes, sum.at[f], bit); });
  }
  shared.sums[i] = sum;
  __syncthreads();
  for (unsigned value = i; value < rows * kFields<Kind>; value += kPairThreads) {
    W total = 0;
    for (unsigned from = value / kFields<Kind>; from < kPairThreads;
         from += greater<unsigned>(split.rows(), kWarp)) {
      total += shared.sums[from].at[value % kFields<Kind>];
    }
    static_cast<W*>(split.sums)[((image * p.rows + top) * kFields<Kind> + value) * split.parts + part] =
        total;
  }
}

constexpr int kFinishLanes = 8;  // for each value

template <class W>
__global__ void __launch_bounds__(kPairThreads)
    box_iou_backward_finish(const W* sums, unsigned parts, int64_t values, W* out) {
  const int64_t value = flat_thread() / kFinishLanes;
  const unsigned first = threadIdx.x % kFinishLanes;
  W total = 0;
  if (value < values) {
#pragma unroll 8
    for (unsigned part = first; part < parts; part += kFinishLanes) total += sums[value * parts + part];
  }
  for (int bit = 1; bit < kFinishLanes; bit *= 2) total += __shfl_xor_sync(kAllLanes, total, bit);
  if (value < values && first == 0) out[value] = total;
}

Split split_for(int64_t images, int64_t rows, int64_t columns, int64_t enough) {
  constexpr int kFewStages = 4;  // take less time than an allocation and a second launch
  const int64_t stages = ceil_div<int64_t>(columns, kPairThreads),
                most_parts = stages > kFewStages ? stages : 1;
  // More rows spread the cost of staging a column, until a stage would have to be cut short.
  Split split{};
  while (split.rows() < lesser<int64_t>(rows, kPairThreads) &&
         16 * split.threads_per_row() >= lesser<int64_t>(columns, kPairThreads) &&
         (split.threads_per_row() >= 2 * columns || 4 * images * split.tiles(rows) * most_parts > enough)) {
    ++split.row_bits;
  }
  const int64_t parts = lesser(most_parts, ceil_div(enough, images * split.tiles(rows)));
  split.parts = static_cast<unsigned>(ceil_div(stages, ceil_div(stages, parts)));
  return split;
}

template <class Kind>
void backward(const typename Kind::Problem& p, const Queue& queue) {
  using W = typename Kind::W;
  const int64_t enough = enough_blocks(), values = p.images * p.rows * kFields<Kind>;
  if (p.columns == 1) {
    return launch(box_iou_backward_pairs<Kind>, ceil_div<int64_t>(p.images * p.rows, kPairThreads),
                  kPairThreads, queue, p);
  }
  Split split = split_for(p.images, p.rows, p.columns, enough);
  split.sums = split.parts == 1 ? p.out : queue.allocate(values * split.parts * sizeof(W));
  launch(box_iou_backward_tiles<Kind>, p.images * split.tiles(p.rows) * split.parts, kPairThreads, queue, p,
         split);
  if (split.parts == 1) return;
  launch(box_iou_backward_finish<W>, ceil_div<int64_t>(values * kFinishLanes, kPairThreads), kPairThreads,
         queue, static_cast<const W*>(split.sums), split.parts, values, static_cast<W*>(p.out));
}

}  // namespace

void box_iou_backward(const BoxIouGradient& p, const Queue& queue) {
  with_work_type(p.dtype, [&](auto zero) { backward<Upright<decltype(zero)>>(p, queue); });
}

void box_iou_rotated_backward(const RotatedIouGradient& p, const Queue& queue) {
  with_work_type(p.dtype, [&](auto zero) { backward<Rotated<decltype(zero)>>(p, queue); });
}

}  // namespace roiops::cuda
