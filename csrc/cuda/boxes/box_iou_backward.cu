// The gradient of the IoU of upright and rotated boxes. That of each first box is a sum over its row of the
// matrix, and every sum has a fixed order.
//
// In box_iou_backward_tiles a block takes a few rows, and goes through their columns a stage at a time. Where
// the rows are too few to fill the GPU, several blocks share them, and box_iou_backward_finish adds up their
// parts. box_iou_backward_pairs gives each pair a thread, for paired boxes, small images and tiny calls.
#include "common/boxes/box_iou.h"
#include "common/boxes/box_iou_rotated.h"
#include "cuda/boxes/box_pairs.cuh"

namespace roiops::cuda {
namespace {

// What the kernels need of a kind of box. A gradient has the form of an `Input`.
template <class Scalar>
struct Upright {
  using W = Scalar;
  using Problem = BoxIouGradient;
  using Input = Box<W>;
  using Prepared = Box<W>;
  static constexpr bool kBalanced = false;  // a gradient costs less than handing its pair to another lane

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
  using Prepared = PreparedBox<W>;
  static constexpr bool kBalanced = true;

  static __device__ __forceinline__ Prepared prepare(const Input& box) { return prepare_rotated(box); }
  static __device__ __forceinline__ Box<W> around(const Prepared& box) { return bounds(box); }
  // The boxes are passed by value, since choosing between a box in registers and one in shared memory would
  // use the stack.
  static __device__ __forceinline__ Input gradient(const Problem& p, Prepared a, Prepared b, W grad) {
    return overlap_gradient(a, b, p.over, grad);
  }
};

template <class Kind>
constexpr int kFields = sizeof(typename Kind::Input) / sizeof(typename Kind::W);

template <class Kind>
struct Fields {
  typename Kind::W at[kFields<Kind>];

  __device__ __forceinline__ void add(const Fields& term) {
    each<kFields<Kind>>([&](int f) { at[f] += term.at[f]; });
  }

  __device__ __forceinline__ Fields of_lane(unsigned lane) const {
    Fields theirs;
    each<kFields<Kind>>([&](int f) { theirs.at[f] = __shfl_sync(kAllLanes, at[f], lane); });
    return theirs;
  }

  // Adds up each run of `lanes`, a power of two.
  __device__ __forceinline__ void add_across(unsigned lanes) {
    for (unsigned bit = 1; bit < lanes; bit *= 2) add(of_lane(threadIdx.x % kWarp ^ bit));
  }
};

// A thread takes each pair, where a tile would have little to share. A row has 2^lane_bits lanes of a warp.
template <class Kind>
__global__ void __launch_bounds__(kPairThreads)
    box_iou_backward_pairs(const __grid_constant__ typename Kind::Problem p, const int lane_bits) {
  using Input = typename Kind::Input;
  const int64_t row = flat_thread() >> lane_bits, column = threadIdx.x & ((1u << lane_bits) - 1);
  const bool has = row < p.images * p.rows && column < p.columns;
  Fields<Kind> sum{};
  if (has) {
    const int64_t image = p.rows == 1 ? row : p.images == 1 ? 0 : row / p.rows;
    const Input first = static_cast<const Input*>(p.first)[row];
    const Input second = static_cast<const Input*>(p.second)[image * p.columns + column];
    const auto grad = static_cast<const typename Kind::W*>(
        p.grad)[image * p.image_stride + (row - image * p.rows) * p.row_stride + column * p.column_stride];
    const auto a = Kind::prepare(first), b = Kind::prepare(second);
    if (may_overlap(Kind::around(a), Kind::around(b))) {
      sum = bit_cast<Fields<Kind>>(Kind::gradient(p, a, b, grad));
    }
  }
  sum.add_across(1u << lane_bits);
  if (has && column == 0) static_cast<Fields<Kind>*>(p.out)[row] = sum;
}

// A row has 2^thread_bits consecutive threads, and a block as many rows as that allows.
struct Split {
  int thread_bits;
  unsigned parts;  // blocks that share a row
  void* sums;      // [images, rows, fields, parts]

  ROIOPS_INLINE unsigned threads() const { return 1u << thread_bits; }
  ROIOPS_INLINE unsigned rows() const { return kPairThreads >> thread_bits; }
  ROIOPS_INLINE unsigned stage() const { return lesser<unsigned>(32 * threads(), kPairThreads); }
  ROIOPS_INLINE int64_t tiles(int64_t all_rows) const {
    return ceil_div<int64_t>(all_rows << thread_bits, kPairThreads);
  }
};

template <class Kind>
struct Shared {
  AlignedBox<typename Kind::W> around_second[kPairThreads];
  typename Kind::Prepared first[kPairThreads], second[kPairThreads];
  Fields<Kind> sums[kPairThreads];
  PairBalancer balancer;
};

template <class Kind>
__global__ void __launch_bounds__(kPairThreads)
    box_iou_backward_tiles(const __grid_constant__ typename Kind::Problem p, const Split split) {
  using W = typename Kind::W;
  using Input = typename Kind::Input;
  ROIOPS_SHARED(Shared<Kind>, shared);
  const unsigned tiles = static_cast<unsigned>(split.tiles(p.rows)), tile = blockIdx.x / split.parts;
  const unsigned part = blockIdx.x % split.parts, i = threadIdx.x;
  const int64_t image = tile / tiles, top = int64_t{tile % tiles} * split.rows();
  const unsigned rows = static_cast<unsigned>(lesser<int64_t>(split.rows(), p.rows - top));
  const unsigned row = i >> split.thread_bits, first_column = i & (split.threads() - 1);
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
    const auto mine = shared.first[lesser(row, rows - 1)];
    uint32_t near = overlap_mask(Kind::around(mine), shared.around_second, first_column, split.threads(),
                                 row < rows ? columns : 0);
    const auto gradient = [&](const typename Kind::Prepared& box, unsigned its_row, unsigned column) {
      const W grad = grads[its_row * p.row_stride + (left + column) * p.column_stride];
      return bit_cast<Fields<Kind>>(Kind::gradient(p, box, shared.second[column], grad));
    };
    if constexpr (Kind::kBalanced) {
      const auto add = [&](bool has, Pair pair, uint32_t consumers) {
        const Fields<Kind> term =
            has ? gradient(shared.first[pair.row()], pair.row(), pair.column()) : Fields<Kind>{};
        do {
          const Fields<Kind> theirs = term.of_lane(consumers ? __ffs(consumers) - 1 : 0);
          if (consumers) sum.add(theirs);
          consumers &= consumers - 1;
        } while (__any_sync(kAllLanes, consumers));
      };
      shared.balancer.distribute(near, {row * Pair::kNextRow + first_column}, split.threads(), add);
    } else {
      for (; near; near &= near - 1) {
        sum.add(gradient(mine, row, first_column + (__ffs(near) - 1) * split.threads()));
      }
    }
    __syncthreads();
  }

  sum.add_across(lesser<unsigned>(split.threads(), kWarp));
  shared.sums[i] = sum;
  __syncthreads();
  for (unsigned value = i; value < rows * kFields<Kind>; value += kPairThreads) {
    const Fields<Kind>* of_row = shared.sums + value / kFields<Kind> * split.threads();
    W total = 0;
    for (unsigned thread = 0; thread < split.threads(); thread += kWarp) {
      total += of_row[thread].at[value % kFields<Kind>];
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

// It aims at `enough` blocks, and makes them less efficient only to reach `fewest`.
Split split_for(int64_t images, int64_t rows, int64_t columns, int64_t fewest, int64_t enough) {
  const int64_t stages = ceil_div<int64_t>(columns, kPairThreads),
                most_parts = stages > tuning::kIouUnsplitMaxStages ? stages : 1;
  // Fewer threads for a row mean more rows to bear the cost of staging a column, but fewer blocks.
  Split split{};
  while (
      split.stage() < lesser<int64_t>(columns, kPairThreads) || split.rows() >= 2 * rows ||
      (split.rows() > 1 && split.threads() < columns && images * split.tiles(rows) * most_parts < fewest)) {
    ++split.thread_bits;
  }
  const int64_t parts = lesser(most_parts, ceil_div(enough, images * split.tiles(rows)));
  split.parts = static_cast<unsigned>(ceil_div(stages, ceil_div(stages, parts)));
  return split;
}

template <class Kind>
void backward(const typename Kind::Problem& p, const Queue& queue) {
  using W = typename Kind::W;
  const int64_t enough = enough_blocks(), values = p.images * p.rows * kFields<Kind>;
  int lane_bits = 0;
  while (lane_bits < 5 && 1 << lane_bits < p.columns) ++lane_bits;
  const int64_t blocks = ceil_div<int64_t>(p.images * p.rows << lane_bits, kPairThreads);
  if (p.columns <= kWarp && little_to_share(p, blocks, enough)) {
    return launch(box_iou_backward_pairs<Kind>, blocks, kPairThreads, queue, p, lane_bits);
  }
  // A PairBalancer needs many pairs to keep its lanes busy.
  Split split = split_for(p.images, p.rows, p.columns, enough / (Kind::kBalanced ? 8 : 4), enough);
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
