// Sorts candidates by falling score. Only the device knows how many have passed a threshold, so a library's
// sort would have to take them all.
#pragma once

#include "common/nms/nms.h"
#include "cuda/idioms.cuh"
#include "cuda/scratch.cuh"
#include "cuda/unrolled.cuh"

namespace roiops::cuda {

// A score's key and its index in the image. No two are equal, so the result of sorting does not depend on the
// order in which they were listed. In both forms the index is the low half of the first word.
template <class S>
struct Ranked;

template <>
struct Ranked<float> {
  int64_t both;

  static __device__ __forceinline__ Ranked of(float score, unsigned index) {
    return {rank_key(score) * (int64_t{1} << 32) + index};
  }
  __device__ __forceinline__ Ranked fetch() const { return {__ldg(&both)}; }
  __device__ __forceinline__ int index() const { return static_cast<int>(both & INT32_MAX); }
  __device__ __forceinline__ bool operator<(const Ranked& other) const { return both < other.both; }
};

template <>
struct alignas(16) Ranked<double> {
  int64_t place, key;

  static __device__ __forceinline__ Ranked of(double score, unsigned index) {
    return {index, rank_key(score)};
  }
  __device__ __forceinline__ Ranked fetch() const { return {__ldg(&place), __ldg(&key)}; }
  __device__ __forceinline__ int index() const { return static_cast<int>(place); }
  __device__ __forceinline__ bool operator<(const Ranked& other) const {
    return (key < other.key) | ((key == other.key) & (place < other.place));
  }
};

// There is a list to sort for each image and level. It lies in `items` where its level lies in `scores`.
struct Ranking {
  DType dtype;
  const void* scores;  // [images, count]
  int64_t images, count;
  int level_count;
  unsigned bounds[kMaxLevels + 1];  // of the levels
  unsigned* sizes;                  // [images, level_count] as `shortlist` counts them, or null to rank all
  void *items, *spare;              // [images, count] of Ranked

  ROIOPS_INLINE unsigned level_size(int level) const { return bounds[level + 1] - bounds[level]; }

  unsigned longest_level() const {
    unsigned longest = 0;
    for (int level = 0; level < level_count; ++level) longest = greater(longest, level_size(level));
    return longest;
  }

  int item_bytes() const { return dtype == DType::kFloat64 ? sizeof(Ranked<double>) : sizeof(Ranked<float>); }

  void take_items(Arena& arena) {
    items = arena.take<char>(images * count * item_bytes());
    spare = arena.take<char>(images * count * item_bytes());
  }
};

void clear(Zeroed zeroed, Stream stream);

// Leaves each list sorted in `items`. Clearing `zeroed` on the way saves the caller a launch.
void sort_lists(const Ranking& ranking, Zeroed zeroed, Stream stream);

constexpr int kRunsAtOnce = 8;

struct Run {
  unsigned begin, size;
};

// How many items come before `item` in the sorted runs run_of(0) to run_of(kRunsAtOnce - 1), none of which is
// longer than `longest`. The binary searches go in step, so that their loads are in flight together. The
// kernel must not write to `items`.
template <class S, class RunOf>
__device__ __forceinline__ unsigned count_before(Ranked<S> item, const Ranked<S>* items, unsigned longest,
                                                 RunOf run_of) {
  unsigned at[kRunsAtOnce], end[kRunsAtOnce], count = 0;
  each<kRunsAtOnce>([&](int k) {
    const Run run = run_of(k);
    at[k] = run.size ? run.begin : 1;  // an empty run probes items[0], and stays where it is
    end[k] = at[k] + run.size;
    count -= at[k];
  });
  for (unsigned step = 1u << (31 - __clz(longest)); step; step /= 2) {
    unsigned next[kRunsAtOnce];
    const Ranked<S>* places[kRunsAtOnce];
    Ranked<S> probes[kRunsAtOnce];
    bool before[kRunsAtOnce];
    each<kRunsAtOnce>([&](int k) { next[k] = at[k] + step; });
    each<kRunsAtOnce>([&](int k) { next[k] = lesser(next[k], end[k]); });
    each<kRunsAtOnce>([&](int k) { places[k] = items + next[k]; });
    each<kRunsAtOnce>([&](int k) { probes[k] = places[k][-1].fetch(); });
    each<kRunsAtOnce>([&](int k) { before[k] = probes[k] < item; });
    each<kRunsAtOnce>([&](int k) { at[k] = before[k] ? next[k] : at[k]; });
  }
  each<kRunsAtOnce>([&](int k) { count += at[k]; });
  return count;
}

// Kernels that read all the scores give each block a segment of one level.
constexpr int kSegmentThreads = 256, kScoresPerThread = 8;
constexpr unsigned kSegment = kSegmentThreads * kScoresPerThread;

ROIOPS_INLINE unsigned segments_per_image(const Ranking& r) {
  unsigned segments = 0;
  for (int level = 0; level < r.level_count; ++level) segments += ceil_div(r.level_size(level), kSegment);
  return segments;
}

template <class S>
struct Segment {
  int64_t image, list;
  int level = 0;
  unsigned first, end;  // this thread's first index, and the level's end
  S scores[kScoresPerThread];

  __device__ __forceinline__ explicit Segment(const Ranking& r) {
    const unsigned segments = segments_per_image(r);
    unsigned place = blockIdx.x % segments;
    while (place >= ceil_div(r.level_size(level), kSegment))
      place -= ceil_div(r.level_size(level++), kSegment);
    image = blockIdx.x / segments;
    list = image * r.level_count + level;
    first = r.bounds[level] + place * kSegment + threadIdx.x;
    end = r.bounds[level + 1];
    const S* all = static_cast<const S*>(r.scores) + image * r.count;
#pragma unroll
    for (int k = 0; k < kScoresPerThread; ++k) scores[k] = has(k) ? all[index(k)] : 0;
  }

  __device__ __forceinline__ unsigned index(int k) const { return first + k * kSegmentThreads; }
  __device__ __forceinline__ bool has(int k) const { return index(k) < end; }
};

// Appends the scores that pass to their list, with one atomic for each warp that has any.
template <class AnySegment, class Passes>
__device__ __forceinline__ void shortlist(const Ranking& r, const AnySegment& segment, Passes passes) {
  using S = std::decay_t<decltype(segment.scores[0])>;
  unsigned passed = 0;
#pragma unroll
  for (int k = 0; k < kScoresPerThread; ++k) passed |= (segment.has(k) && passes(segment.scores[k])) << k;
  if (!__any_sync(kAllLanes, passed)) return;
  const unsigned sum = warp_inclusive_sum(__popc(passed));
  unsigned start = 0;
  if (threadIdx.x % kWarp == kWarp - 1) start = atomicAdd(r.sizes + segment.list, sum);
  start = __shfl_sync(kAllLanes, start, kWarp - 1) + sum - __popc(passed);
  Ranked<S>* out =
      static_cast<Ranked<S>*>(r.items) + segment.image * r.count + r.bounds[segment.level] + start;
#pragma unroll
  for (int k = 0; k < kScoresPerThread; ++k) {
    if (passed >> k & 1) *out++ = Ranked<S>::of(segment.scores[k], segment.index(k));
  }
}

}  // namespace roiops::cuda
