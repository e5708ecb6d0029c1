// Each image's anchors are sorted by score once, over all levels. An anchor is a candidate if fewer than
// `pre_nms` of its own level come before it, so counting levels along the sorted order both picks the
// candidates and gives each its place. Only they are decoded. NMS follows, with levels for classes.
#include "cuda/launch.cuh"

namespace roiops::cuda {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / kWarp, kGatherThreads = 256;

// Arrays of [images, candidates], but for the last three.
struct Scratch {
  void* boxes;
  int64_t *anchors, *levels;
  bool* large_enough;
  int* level_counts;  // [images, blocks, kMaxLevels]
  int64_t* keep;      // [images, most_kept]
  void* nms;
  size_t bytes;
};

// With one level, the candidates are simply the first of the sorted order.
ROIOPS_INLINE int64_t blocks_per_image(const Propose& p) {
  return ceil_div<int64_t>(p.level_count > 1 ? p.count : p.candidates, kThreads);
}

ROIOPS_INLINE int64_t most_kept(const Propose& p) { return lesser(p.post_nms, p.candidates); }

Scratch lay_out(const Propose& p, void* memory) {
  size_t bytes = 0;
  const auto take = [&](size_t size) {
    void* start = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory) + bytes);
    bytes += ceil_div<size_t>(size, 16) * 16;
    return start;
  };
  const size_t slots = p.images * p.candidates;
  return {take(slots * (p.box_dtype == DType::kFloat64 ? sizeof(Box<double>) : sizeof(Box<float>))),
          static_cast<int64_t*>(take(slots * sizeof(int64_t))),
          static_cast<int64_t*>(take(slots * sizeof(int64_t))),
          static_cast<bool*>(take(slots)),
          static_cast<int*>(take(p.images * blocks_per_image(p) * kMaxLevels * sizeof(int))),
          static_cast<int64_t*>(take(p.images * most_kept(p) * sizeof(int64_t))),
          take(nms_scratch_bytes(p.images, p.candidates)),
          bytes};
}

// A thread's place in its image's sorted order. Past the end, its level is -1.
struct Place {
  int64_t image, block, anchor;
  int level;
};

__device__ __forceinline__ Place place_of(const Propose& p, const int64_t* order) {
  const unsigned blocks = static_cast<unsigned>(blocks_per_image(p));
  const int64_t image = blockIdx.x / blocks, block = blockIdx.x % blocks,
                rank = block * kThreads + threadIdx.x;
  const int64_t anchor = rank < p.count ? order[image * p.count + rank] : -1;
  return {image, block, anchor, anchor < 0 ? -1 : level_of(p, anchor)};
}

struct LevelCounts {
  int of_warp[kWarps][kMaxLevels];
  int earlier[kMaxLevels];  // in the blocks before this one
};

// The whole block must call it.
__device__ __forceinline__ void count_by_warp(const Propose& p, int level, LevelCounts& counts) {
  for (int each = 0; each < p.level_count; ++each) {
    const unsigned members = __ballot_sync(kAllLanes, level == each);
    if (threadIdx.x % kWarp == 0) counts.of_warp[threadIdx.x / kWarp][each] = __popc(members);
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads)
    propose_forward_count(const __grid_constant__ Propose p, const int64_t* order, int* level_counts) {
  ROIOPS_SHARED(LevelCounts, counts);
  count_by_warp(p, place_of(p, order).level, counts);
  if (static_cast<int>(threadIdx.x) >= p.level_count) return;
  int total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += counts.of_warp[warp][threadIdx.x];
  level_counts[int64_t{blockIdx.x} * kMaxLevels + threadIdx.x] = total;
}

template <class W>
__global__ void __launch_bounds__(kThreads)
    propose_forward_decode(const __grid_constant__ Propose p, const int64_t* order, const Scratch scratch) {
  ROIOPS_SHARED(LevelCounts, counts);
  const Place place = place_of(p, order);
  int64_t slot = place.block * kThreads + threadIdx.x;
  bool chosen = slot < p.candidates;
  if (p.level_count > 1) {
    if (threadIdx.x < kMaxLevels) counts.earlier[threadIdx.x] = 0;
    count_by_warp(p, place.level, counts);
    const int mine = threadIdx.x % kMaxLevels;
    const int* of_block = scratch.level_counts + place.image * blocks_per_image(p) * kMaxLevels;
    int sum = 0;
    for (int64_t i = threadIdx.x; mine < p.level_count && i < place.block * kMaxLevels; i += kThreads)
      sum += of_block[i];
    if (sum) atomicAdd(&counts.earlier[mine], sum);
    __syncthreads();
    if (static_cast<int>(threadIdx.x) < p.level_count) {  // each warp's count becomes the count before it
      for (int warp = 0, before = counts.earlier[mine]; warp < kWarps; ++warp) {
        const int here = counts.of_warp[warp][mine];
        counts.of_warp[warp][mine] = before;
        before += here;
      }
    }
    __syncthreads();
    slot = 0;
    chosen = false;
    for (int level = 0; level < p.level_count; ++level) {
      const unsigned lower =
          __ballot_sync(kAllLanes, place.level == level) & ((1u << threadIdx.x % kWarp) - 1);
      const int64_t before = counts.of_warp[threadIdx.x / kWarp][level] + __popc(lower);
      slot += lesser(before, p.pre_nms);
      chosen |= level == place.level && before < p.pre_nms;
    }
  }
  if (!chosen) return;
  slot += place.image * p.candidates;
  Box<W> box;
  scratch.large_enough[slot] = make_proposal(p, place.image, place.anchor, box);
  static_cast<Pack<W, 4>*>(scratch.boxes)[slot] = {{box.x1, box.y1, box.x2, box.y2}};
  scratch.anchors[slot] = place.anchor;
  if (p.level_count > 1) scratch.levels[slot] = place.level;
}

template <class W, class S>
__global__ void __launch_bounds__(kGatherThreads)
    propose_forward_gather(const __grid_constant__ Propose p, const Scratch scratch) {
  const int64_t index = flat_thread(), image = index / p.post_nms, rank = index % p.post_nms;
  if (image >= p.images) return;
  Pack<W, 4> box{};
  S score = 0;
  if (rank < p.out_counts[image]) {
    const int64_t slot = image * p.candidates + scratch.keep[image * most_kept(p) + rank];
    box = static_cast<const Pack<W, 4>*>(scratch.boxes)[slot];
    score = static_cast<const S*>(p.scores)[image * p.count + scratch.anchors[slot]];
  }
  static_cast<Pack<W, 4>*>(p.out_boxes)[index] = box;
  static_cast<S*>(p.out_scores)[index] = score;
}

}  // namespace

size_t propose_scratch_bytes(const Propose& p) { return lay_out(p, nullptr).bytes; }

void propose(const Propose& p, const int64_t* order, void* memory, Stream stream) {
  const Scratch scratch = lay_out(p, memory);
  const int64_t blocks = p.images * blocks_per_image(p);
  if (p.level_count > 1)
    launch(propose_forward_count, blocks, kThreads, stream, p, order, scratch.level_counts);
  with_work_type(p.box_dtype, [&](auto box_zero) {
    using W = decltype(box_zero);
    launch(propose_forward_decode<W>, blocks, kThreads, stream, p, order, scratch);
    const Nms problem{
        p.box_dtype,  p.score_dtype, scratch.boxes,   nullptr, p.level_count > 1 ? scratch.levels : nullptr,
        p.images,     p.candidates,  p.iou_threshold, NAN,     most_kept(p),
        scratch.keep, p.out_counts};
    nms(problem, {nullptr, scratch.large_enough}, scratch.nms, stream);
    with_work_type(p.score_dtype, [&](auto score_zero) {
      launch(propose_forward_gather<W, decltype(score_zero)>,
             ceil_div<int64_t>(p.images * p.post_nms, kGatherThreads), kGatherThreads, stream, p, scratch);
    });
  });
}

}  // namespace roiops::cuda
