// A merge sort in which each item finds its own place by counting the items before it: first in its tile of
// 256, then in 16 sorted runs at a time. That takes more comparisons than a sort needs, but no thread waits
// for another. Each 16-fold growth in size adds one launch, so 4,096 items take two and a million take four.
// The host launches for the longest that a list could be, and a list that is already sorted skips the
// remaining merges.
#include "cuda/nms/ranking.cuh"

namespace roiops::cuda {
namespace {

constexpr unsigned kTile = 256, kFanIn = 16, kAtOnce = 8;
constexpr unsigned kMergeThreads = 64;  // few, to spread a short list's scattered loads over many caches
constexpr int64_t kEnoughBlocks =
    1024;  // to fill a GPU. With a short list, more would only start and return.

ROIOPS_INLINE int merges_for(unsigned size, uint64_t run) {
  int merges = 0;
  for (; run < size; run *= kFanIn) ++merges;
  return merges;
}

// The list that a block works on. It takes every `step` items from `first`, one for each thread.
template <class S>
struct List {
  const Ranking& r;
  int64_t offset;
  unsigned begin, size, first, step;

  __device__ __forceinline__ List(const Ranking& r, unsigned blocks_per_list) : r(r) {
    const unsigned list = blockIdx.x / blocks_per_list, level = list % r.level_count;
    begin = r.bounds[level];
    offset = list / r.level_count * r.count + begin;
    size = r.sizes ? r.sizes[list] : r.level_size(level);
    first = blockIdx.x % blocks_per_list * blockDim.x;
    step = blocks_per_list * blockDim.x;
  }

  // The two arrays alternate so that the last merge ends in `items`.
  __device__ __forceinline__ Ranked<S>* with_merges_left(int merges) const {
    return static_cast<Ranked<S>*>(merges % 2 ? r.spare : r.items) + offset;
  }
};

__global__ void nms_forward_clear(const Zeroed zeroed) { zeroed.clear(); }

template <class S>
struct alignas(16) Tile {
  Ranked<S> items[kTile];
};

template <class S>
__global__ void __launch_bounds__(kTile)
    nms_forward_sort_tiles(const __grid_constant__ Ranking r, unsigned blocks_per_list, const Zeroed zeroed) {
  ROIOPS_SHARED(Tile<S>, tile);
  zeroed.clear();
  const List<S> list(r, blocks_per_list);
  Ranked<S>* out = list.with_merges_left(merges_for(list.size, kTile));
  for (unsigned first = list.first; first < list.size; first += list.step) {
    const unsigned i = first + threadIdx.x, size = lesser(list.size - first, kTile);
    Ranked<S> mine = Ranked<S>::of(S(NAN), INT32_MAX);  // after every real one
    if (i < list.size) {
      mine = r.sizes ? list.with_merges_left(0)[i]
                     : Ranked<S>::of(static_cast<const S*>(r.scores)[list.offset + i], list.begin + i);
    }
    tile.items[threadIdx.x] = mine;
    __syncthreads();
    if (i < list.size) {
      unsigned place = first, counts[kAtOnce] = {};
      for (unsigned j = 0; j < size; j += kAtOnce) {
        Ranked<S> others[kAtOnce];
        bool before[kAtOnce];
        each<kAtOnce>([&](int k) { others[k] = tile.items[j + k]; });
        each<kAtOnce>([&](int k) { before[k] = others[k] < mine; });
        each<kAtOnce>([&](int k) { counts[k] += before[k]; });
      }
      each<kAtOnce>([&](int k) { place += counts[k]; });
      out[place] = mine;
    }
    __syncthreads();
  }
}

template <class S>
__global__ void __launch_bounds__(kMergeThreads)
    nms_forward_sort_merge(const __grid_constant__ Ranking r, unsigned blocks_per_list, int run_bits) {
  const List<S> list(r, blocks_per_list);
  const unsigned run = 1u << run_bits;
  const int merges = merges_for(list.size, run);
  if (merges == 0) return;
  const Ranked<S>* in = list.with_merges_left(merges);
  const unsigned runs = ((list.size - 1) >> run_bits) + 1;
  for (unsigned i = list.first + threadIdx.x; i < list.size; i += list.step) {
    const Ranked<S> mine = in[i];
    const unsigned first_run = (i >> run_bits) / kFanIn * kFanIn, end_run = lesser(first_run + kFanIn, runs);
    unsigned place = first_run * run;
    for (unsigned some = first_run; some < end_run; some += kRunsAtOnce) {
      place += count_before(mine, in, run, [&](int k) {
        const unsigned begin = (some + k) * run;
        return some + k < end_run ? Run{begin, lesser(list.size - begin, run)} : Run{};
      });
    }
    list.with_merges_left(merges - 1)[place] = mine;
  }
}

}  // namespace

void clear(Zeroed zeroed, Stream stream) {
  launch(nms_forward_clear, lesser(ceil_div<int64_t>(zeroed.count, 256), kEnoughBlocks), 256, stream, zeroed);
}

void sort_lists(const Ranking& r, Zeroed zeroed, Stream stream) {
  const unsigned longest = r.longest_level();
  const int64_t lists = r.images * r.level_count;
  const auto blocks_per_list = static_cast<unsigned>(
      lesser<int64_t>(ceil_div(longest, kTile), greater<int64_t>(kEnoughBlocks / lists, kFanIn)));
  with_work_type(r.dtype, [&](auto zero) {
    using S = decltype(zero);
    launch(nms_forward_sort_tiles<S>, lists * blocks_per_list, kTile, stream, r, blocks_per_list, zeroed);
    for (uint64_t run = kTile; run < longest; run *= kFanIn) {
      const unsigned blocks = blocks_per_list * (kTile / kMergeThreads);
      launch(nms_forward_sort_merge<S>, lists * blocks, kMergeThreads, stream, r, blocks,
             __builtin_ctzll(run));
    }
  });
}

}  // namespace roiops::cuda
