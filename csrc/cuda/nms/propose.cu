// Two passes of a radix select find, for each image and level, the leading 22 bits of the score at the cut.
// The anchors up to that are sorted: the `pre_nms` best, and the few that share those bits with the last. The
// sort settles the exact cut and its ties, so no further pass is needed. The best of each level are then
// merged and decoded, and NMS follows, with levels for classes.
#include "common/nms/propose.h"
#include "cuda/nms/ranking.cuh"
#include "cuda/nms/suppress.cuh"
#include "cuda/tuning.cuh"

namespace roiops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPasses = 2, kDigitBits = 11, kDigits = 1 << kDigitBits;
constexpr int kDigitsPerThread = kDigits / kSegmentThreads;

struct Histogram {
  Pack<unsigned, kDigitsPerThread> of_thread[kSegmentThreads];

  __device__ __forceinline__ unsigned* of_digit(unsigned digit) {
    return &of_thread[digit / kDigitsPerThread].at[digit % kDigitsPerThread];
  }
};

struct Scratch {
  Ranking ranking;
  ImageState* states;
  Histogram* histograms;  // [images, levels, kPasses]
  Zeroed zeroed;
  void* boxes;  // this and the next three are [images, candidates]
  int* anchors;
  int64_t* levels;
  bool* large_enough;
  int64_t* keep;  // [images, most_kept]
  uint32_t* overlaps;
  bool selects;
  size_t bytes;
};

ROIOPS_INLINE int64_t most_kept(const Propose& p) { return lesser(p.post_nms, p.candidates); }

Scratch lay_out(const Propose& p, void* memory) {
  Arena arena(memory);
  Scratch s{};
  s.ranking = {p.score_dtype, p.scores, p.images, p.count, p.level_count, {}, {}, {}, {}};
  for (int level = 0; level < p.level_count; ++level) {
    s.ranking.bounds[level + 1] = static_cast<unsigned>(p.level_ends[level]);
  }
  s.selects = s.ranking.longest_level() > tuning::kRadixSelectMinAnchors &&
              s.ranking.longest_level() / tuning::kRadixSelectMinRatio > p.pre_nms;
  s.states = arena.take<ImageState>(p.images);
  if (s.selects) {
    s.ranking.sizes = arena.take<unsigned>(p.images * p.level_count);
    s.histograms = arena.take<Histogram>(p.images * p.level_count * kPasses);
  }
  s.zeroed = arena.all_so_far();
  s.ranking.take_items(arena);
  const int64_t slots = p.images * p.candidates;
  s.boxes =
      arena.take<char>(slots * (p.box_dtype == DType::kFloat64 ? sizeof(Box<double>) : sizeof(Box<float>)));
  s.anchors = arena.take<int>(slots);
  s.levels = arena.take<int64_t>(slots);
  s.large_enough = arena.take<bool>(slots);
  s.keep = arena.take<int64_t>(p.images * most_kept(p));
  s.overlaps = arena.take<uint32_t>(p.images * overlap_words(p.candidates));
  s.bytes = arena.bytes();
  return s;
}

// The first digits of a score's key, as a number that rises as the score falls.
template <class S>
__device__ __forceinline__ unsigned leading_digits(S score, int digits) {
  const auto high = static_cast<unsigned>(rank_key(score) >> (8 * sizeof(S) - 32)) ^ 0x80000000u;
  return digits ? high >> (32 - digits * kDigitBits) : 0;
}

// The leading digits of the last anchor that is wanted, and how many of those that share them are wanted.
struct Cut {
  unsigned digits, wanted;
};

struct CutSearch {
  unsigned warp_totals[kSegmentThreads / kWarp];
  Cut cut;
};

// Every block finds the cut for itself, which is quicker than a launch for one to do so. The level must have
// more than `wanted` anchors, and the whole block must call it.
__device__ __forceinline__ Cut find_cut(const Histogram* histograms, int passes, unsigned wanted,
                                        CutSearch& search) {
  Cut cut{0, wanted};
  for (int pass = 0; pass < passes; ++pass) {
    const Pack<unsigned, kDigitsPerThread> counts = histograms[pass].of_thread[threadIdx.x];
    unsigned total = 0;
#pragma unroll
    for (int k = 0; k < kDigitsPerThread; ++k) total += counts.at[k];
    unsigned before = warp_inclusive_sum(total) - total;
    if (threadIdx.x % kWarp == kWarp - 1) search.warp_totals[threadIdx.x / kWarp] = before + total;
    __syncthreads();
    for (unsigned warp = 0; warp < threadIdx.x / kWarp; ++warp) before += search.warp_totals[warp];
#pragma unroll
    for (int k = 0; k < kDigitsPerThread; ++k) {
      if (before < cut.wanted && cut.wanted <= before + counts.at[k]) {
        search.cut = {cut.digits << kDigitBits | (threadIdx.x * kDigitsPerThread + k), cut.wanted - before};
      }
      before += counts.at[k];
    }
    __syncthreads();
    cut = search.cut;
  }
  return cut;
}

struct Counting {
  Histogram histogram;
  CutSearch search;
};

// Counts the next digit of the scores that share the cut's earlier ones.
template <class S>
__global__ void __launch_bounds__(kSegmentThreads, 2)
    propose_forward_count(const __grid_constant__ Ranking r, Histogram* histograms, unsigned wanted,
                          int pass) {
  ROIOPS_SHARED(Counting, shared);
  const Segment<S> segment(r);
  if (r.level_size(segment.level) <= wanted) return;
  histograms += segment.list * kPasses;
  shared.histogram.of_thread[threadIdx.x] = {};
  __syncthreads();
  const Cut cut = find_cut(histograms, pass, wanted, shared.search);
#pragma unroll
  for (int k = 0; k < kScoresPerThread; ++k) {
    const unsigned digits = leading_digits(segment.scores[k], pass + 1);
    if (segment.has(k) && digits / kDigits == cut.digits)
      atomicAdd(shared.histogram.of_digit(digits % kDigits), 1u);
  }
  __syncthreads();
  for (unsigned digit = threadIdx.x; digit < kDigits; digit += kSegmentThreads) {
    const unsigned count = *shared.histogram.of_digit(digit);
    if (count) atomicAdd(histograms[pass].of_digit(digit), count);
  }
}

template <class S>
__global__ void __launch_bounds__(kSegmentThreads)
    propose_forward_shortlist(const __grid_constant__ Ranking r, const Histogram* histograms,
                              unsigned wanted) {
  ROIOPS_SHARED(CutSearch, search);
  const Segment<S> segment(r);
  const unsigned last = r.level_size(segment.level) <= wanted
                            ? UINT32_MAX
                            : find_cut(histograms + segment.list * kPasses, kPasses, wanted, search).digits;
  shortlist(r, segment, [&](S score) { return leading_digits(score, kPasses) <= last; });
}

// A thread takes each candidate. Its place in the image's order is the number of better ones in all levels.
template <class W, class S>
__global__ void __launch_bounds__(kThreads, 2)
    propose_forward_decode(const __grid_constant__ Propose p, const __grid_constant__ Scratch scratch) {
  static_assert(kMaxLevels <= kRunsAtOnce);
  const Ranking& r = scratch.ranking;
  const unsigned blocks = ceil_div<unsigned>(p.candidates, kThreads),
                 wanted = lesser(p.pre_nms, p.candidates);
  const int64_t image = blockIdx.x / blocks;
  unsigned place = blockIdx.x % blocks * kThreads + threadIdx.x;
  if (place >= p.candidates) return;
  const auto best_of = [&](int level) {
    return level < r.level_count ? Run{r.bounds[level], lesser(r.level_size(level), wanted)} : Run{};
  };
  int level = 0;
  while (place >= best_of(level).size) place -= best_of(level++).size;
  const Ranked<S>* items = static_cast<const Ranked<S>*>(r.items) + image * p.count;
  const Ranked<S> mine = items[r.bounds[level] + place];
  Box<W> box;
  const bool large_enough = make_proposal(p, image, mine.index(), box);
  if (r.level_count > 1) place = count_before(mine, items, wanted, best_of);
  const int64_t slot = image * p.candidates + place;
  static_cast<Pack<W, 4>*>(scratch.boxes)[slot] = {{box.x1, box.y1, box.x2, box.y2}};
  scratch.large_enough[slot] = large_enough;
  scratch.anchors[slot] = mine.index();
  if (r.level_count > 1) scratch.levels[slot] = level;
}

template <class W, class S>
__global__ void __launch_bounds__(kThreads)
    propose_forward_gather(const __grid_constant__ Propose p, const __grid_constant__ Scratch scratch) {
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

void propose(const Propose& p, const Queue& queue) {
  const Stream stream = queue.stream;
  const Scratch s = lay_out(p, queue.allocate(lay_out(p, nullptr).bytes));
  const Ranking& r = s.ranking;
  with_work_type(p.score_dtype, [&](auto score_zero) {
    using S = decltype(score_zero);
    if (s.selects) {
      const int64_t blocks = p.images * segments_per_image(r);
      const auto wanted = static_cast<unsigned>(p.pre_nms);
      clear(s.zeroed, stream);
      for (int pass = 0; pass < kPasses; ++pass) {
        launch(propose_forward_count<S>, blocks, kSegmentThreads, stream, r, s.histograms, wanted, pass);
      }
      launch(propose_forward_shortlist<S>, blocks, kSegmentThreads, stream, r, s.histograms, wanted);
    }
    sort_lists(r, s.selects ? Zeroed{} : s.zeroed, stream);
    with_work_type(p.box_dtype, [&](auto box_zero) {
      using W = decltype(box_zero);
      launch(propose_forward_decode<W, S>, p.images * ceil_div<int64_t>(p.candidates, kThreads), kThreads,
             stream, p, s);
      const int64_t* classes = p.level_count > 1 ? s.levels : nullptr;
      const Nms problem{p.box_dtype,  p.score_dtype,   s.boxes, nullptr,      classes, p.images,
                        p.candidates, p.iou_threshold, NAN,     most_kept(p), s.keep,  p.out_counts};
      suppress(problem, {nullptr, 0, nullptr, s.large_enough}, s.states, s.overlaps, stream);
      launch(propose_forward_gather<W, S>, ceil_div<int64_t>(p.images * p.post_nms, kThreads), kThreads,
             stream, p, s);
    });
  });
}

}  // namespace roiops::cuda
