// A thread holds one box, and the ground-truth boxes pass through shared memory. With `keep_best`, a first
// kernel finds each ground-truth box's best IoU with an integer atomic. The second computes the IoUs again,
// which costs less than storing them.
#include "common/boxes/match_boxes.h"
#include "cuda/launch.cuh"

namespace roiops::cuda {
namespace {

constexpr int kThreads = 128;

// IoUs are never negative, so their bits order as they do, and an integer atomic takes their maximum.
template <class W>
using Bits = std::conditional_t<sizeof(W) == 8, unsigned long long, unsigned>;

template <class W>
struct TruthTile {
  alignas(16) Box<W> boxes[kThreads];
  Bits<W> best[kThreads];
};

// Past the end it gives a point, which overlaps nothing.
template <class W>
__device__ __forceinline__ Box<W> box_at(const void* boxes, int64_t index, int64_t count) {
  return index < count ? proper_or_point(static_cast<const Box<W>*>(boxes)[index]) : Box<W>{};
}

template <class W>
__global__ void __launch_bounds__(kThreads) match_boxes_forward_best(const MatchBoxes p) {
  ROIOPS_SHARED(TruthTile<W>, tile);
  const Box<W> mine = box_at<W>(p.boxes, flat_thread(), p.count);
  for (int64_t first = 0; first < p.truth_count; first += kThreads) {
    tile.boxes[threadIdx.x] = box_at<W>(p.truth, first + threadIdx.x, p.truth_count);
    tile.best[threadIdx.x] = 0;
    __syncthreads();
    for (int t = 0; t < lesser<int64_t>(kThreads, p.truth_count - first); ++t) {
      const Box<W> truth = tile.boxes[t];
      if (intersection(truth, mine) > 0) atomicMax(&tile.best[t], bit_cast<Bits<W>>(iou(truth, mine)));
    }
    __syncthreads();
    if (const Bits<W> best = tile.best[threadIdx.x])
      atomicMax(static_cast<Bits<W>*>(p.truth_best) + first + threadIdx.x, best);
  }
}

template <class W>
__global__ void __launch_bounds__(kThreads) match_boxes_forward(const MatchBoxes p) {
  ROIOPS_SHARED(TruthTile<W>, tile);
  const Box<W> mine = box_at<W>(p.boxes, flat_thread(), p.count);
  W most = 0;
  int64_t winner = 0;
  bool is_best = false;
  for (int64_t first = 0; first < p.truth_count; first += kThreads) {
    const int64_t index = first + threadIdx.x;
    tile.boxes[threadIdx.x] = box_at<W>(p.truth, index, p.truth_count);
    tile.best[threadIdx.x] =
        p.truth_best && index < p.truth_count ? static_cast<const Bits<W>*>(p.truth_best)[index] : 0;
    __syncthreads();
    for (int t = 0; t < lesser<int64_t>(kThreads, p.truth_count - first); ++t) {
      const Box<W> truth = tile.boxes[t];
      if (!(intersection(truth, mine) > 0)) continue;
      const W overlap = iou(truth, mine);
      if (overlap > most) most = overlap, winner = first + t;
      is_best |= overlap > 0 && bit_cast<Bits<W>>(overlap) == tile.best[t];
    }
    __syncthreads();
  }
  if (flat_thread() >= p.count) return;
  p.out[flat_thread()] = match_of(p, winner, most, is_best);
  if (p.overlaps) static_cast<W*>(p.overlaps)[flat_thread()] = most;
}

}  // namespace

void match_boxes(const MatchBoxes& p, Stream stream) {
  with_work_type(p.dtype, [&](auto zero) {
    using W = decltype(zero);
    const int64_t blocks = ceil_div<int64_t>(p.count, kThreads);
    if (p.truth_best) launch(match_boxes_forward_best<W>, blocks, kThreads, stream, p);
    launch(match_boxes_forward<W>, blocks, kThreads, stream, p);
  });
}

}  // namespace roiops::cuda
