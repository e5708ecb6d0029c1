// Soft-NMS is sequential, but only within a connected component of the graph that joins two boxes if one
// would decay the other. A union-find over all pairs finds the components. Each block is then assigned some
// of them, and selects their boxes one by one, so one large component is the work of one block. Boxes are
// selected in the order of their final scores, so a sort merges the blocks' results. A short call is one
// block that writes the output itself.
#include "common/nms/soft_nms.h"
#include "cuda/nms/ranking.cuh"
#include "cuda/tuning.cuh"

namespace roiops::cuda {
namespace {

constexpr int kTile = 128, kSelectThreads = 512, kSelectWarps = kSelectThreads / kWarp;
constexpr int64_t kMostBlocksPerSm = 64;  // beyond which a block compares several pairs of tiles

template <class W>
struct Candidate {
  Pack<W, 4> corners;
  W score;
  int32_t index;
  int64_t class_id;

  __device__ __forceinline__ Box<W> box() const { return bit_cast<Box<W>>(corners); }

  static __device__ __forceinline__ Candidate at(const SoftNms& p, int32_t index) {
    return {bit_cast<Pack<W, 4>>(proper_or_point(static_cast<const Box<W>*>(p.boxes)[index])),
            static_cast<const W*>(p.scores)[index], index, p.classes ? p.classes[index] : 0};
  }
};

// A union-find forest in which every link leads to a higher index, so that 0 stands for none.
struct Components {
  int32_t* links;  // null if all boxes go to one block

  // Shortens the path on the way, since boxes in a row would make it as long as the row.
  __device__ __forceinline__ int32_t root(int32_t box) const {
    const volatile int32_t* live = links;  // other threads are raising them
    for (int32_t next = live[box]; next;) {
      const int32_t after = live[next];
      if (after) atomicMax(links + box, after);
      box = next, next = after;
    }
    return box;
  }

  // If another thread has linked the lower root meanwhile, where that link led is joined in its turn.
  __device__ __forceinline__ int32_t join(int32_t a, int32_t b) const {
    for (;;) {
      a = root(a), b = root(b);
      if (a == b) return a;
      const int32_t high = greater(a, b), old = atomicMax(links + lesser(a, b), high);
      if (!old) return high;
      a = old, b = high;
    }
  }
};

template <class W>
struct Tile {
  Candidate<W> boxes[kTile];  // with each one's root for its index
};

// A block compares two tiles of boxes at a time, the second from the half of them that follows the first.
template <class W>
__global__ void __launch_bounds__(kTile, 4)
    soft_nms_forward_components(const __grid_constant__ SoftNms p, Components components) {
  ROIOPS_SHARED(Tile<W>, tile);
  const Decay<W> decay = Decay<W>::of(p);
  const auto load = [&](int64_t number) {
    const int64_t index = number * kTile + threadIdx.x;
    Candidate<W> box = Candidate<W>::at(p, lesser(index, p.count - 1));
    if (index >= p.count || !decay.may_be_taken(box.score)) box.corners = {};
    box.index = components.root(box.index);
    return box;
  };
  const int64_t tiles = ceil_div<int64_t>(p.count, kTile), partners = tiles / 2 + 1;
  for (int64_t pair = blockIdx.x; pair < tiles * partners; pair += gridDim.x) {
    const int64_t first = pair % tiles;
    Candidate<W> mine = load(first);
    tile.boxes[threadIdx.x] = load((first + pair / tiles) % tiles);
    __syncthreads();
    for (int word = 0; word < kTile && area(mine.box()) > 0; word += 32) {
      unsigned touching = 0;
#pragma unroll 8
      for (int j = 0; j < 32; ++j)
        touching |= unsigned{intersection(mine.box(), tile.boxes[word + j].box()) > 0} << j;
      for (; touching; touching &= touching - 1) {
        const Candidate<W>& other = tile.boxes[word + __ffs(touching) - 1];
        if (other.index != mine.index && other.class_id == mine.class_id &&
            iou(mine.box(), other.box()) > decay.iou_threshold) {
          mine.index = components.join(mine.index, other.index);
        }
      }
    }
    __syncthreads();
  }
}

// Assigns each component to a block of the next kernel.
template <class W>
__global__ void soft_nms_forward_assign(const __grid_constant__ SoftNms p, Components components,
                                        unsigned blocks, uint32_t* owners) {
  const int64_t i = flat_thread();
  if (i >= p.count) return;
  const bool enters = Decay<W>::of(p).may_be_taken(static_cast<const W*>(p.scores)[i]);
  owners[i] = enters ? uint64_t{components.root(i) * 0x9e3779b1u} * blocks >> 32 : blocks;
}

template <class W>
struct SelectShared {
  Candidate<W> best[2][kSelectWarps];  // of each warp. Steps use the two in turn, which saves a barrier.
  unsigned size, filled, start;
};

struct Shares {
  const uint32_t* owners;  // [count], or null for one block
  unsigned* used;          // entries of `candidates`
  void* candidates;        // [count]
};

template <class W>
__device__ __forceinline__ bool beats(W score, int32_t index, W other_score, int32_t other_index) {
  return (score > other_score) | ((score == other_score) & (index < other_index));
}

// The index of the best among each `kWidth` lanes.
template <int kWidth, class W>
__device__ __forceinline__ int32_t best_index(W score, int32_t index) {
#pragma unroll
  for (int step = kWidth / 2; step; step /= 2) {
    const W other_score = __shfl_xor_sync(kAllLanes, score, step);
    const int32_t other_index = __shfl_xor_sync(kAllLanes, index, step);
    if (beats(other_score, other_index, score, index)) score = other_score, index = other_index;
  }
  return index;
}

// Each thread owns every kSelectThreads-th candidate of the block, and keeps those that may still be taken in
// front.
template <class W>
__global__ void __launch_bounds__(kSelectThreads, 1)
    soft_nms_forward_select(const __grid_constant__ SoftNms p, Shares shares,
                            const __grid_constant__ Ranking r) {
  ROIOPS_SHARED(SelectShared<W>, shared);
  const Decay<W> decay = Decay<W>::of(p);
  const auto each_own = [&](auto body) {
    for (int64_t i = threadIdx.x; i < p.count; i += kSelectThreads) {
      if (shares.owners ? shares.owners[i] == blockIdx.x
                        : decay.may_be_taken(static_cast<const W*>(p.scores)[i]))
        body(i);
    }
  };
  if (threadIdx.x == 0) shared.size = shared.filled = shared.start = 0;
  __syncthreads();
  if (shares.owners) {
    each_own([&](int32_t) { atomicAdd(&shared.size, 1u); });
    __syncthreads();
    if (threadIdx.x == 0) shared.start = atomicAdd(shares.used, shared.size);
    __syncthreads();
  }
  Candidate<W>* all = static_cast<Candidate<W>*>(shares.candidates) + shared.start;
  each_own([&](int32_t i) { all[atomicAdd(&shared.filled, 1u)] = Candidate<W>::at(p, i); });
  __syncthreads();

  const Candidate<W> none{{}, decay.score_threshold, -1, 0};  // beats all that are not above the threshold
  Candidate<W> taken = none;
  unsigned end = shared.filled;
  int64_t kept = 0;
  for (; kept < p.max_output; ++kept) {
    Candidate<W> best = none;
    unsigned to = threadIdx.x;
    for (unsigned from = to; from < end; from += kSelectThreads) {
      Candidate<W> box = all[from];
      const bool decays = box.class_id == taken.class_id && intersection(box.box(), taken.box()) > 0;
      if (decays) box.score *= decay.factor(iou(box.box(), taken.box()));
      if (box.index == taken.index || !decay.may_be_taken(box.score)) continue;
      if (decays || to != from) all[to] = box;
      to += kSelectThreads;
      if (beats(box.score, box.index, best.score, best.index)) best = box;
    }
    end = to;
    Candidate<W>* bests = shared.best[kept % 2];
    const unsigned winners =
        __ballot_sync(kAllLanes, best_index<kWarp>(best.score, best.index) == best.index);
    if (threadIdx.x % kWarp + 1 == unsigned(__ffs(winners))) bests[threadIdx.x / kWarp] = best;
    __syncthreads();
    const Candidate<W>& entry = bests[threadIdx.x % kSelectWarps];
    taken = bests[__ffs(__ballot_sync(kAllLanes,
                                      best_index<kSelectWarps>(entry.score, entry.index) == entry.index)) -
                  1];
    if (taken.index < 0) break;
    if (threadIdx.x > 0) continue;
    if (shares.owners) {
      static_cast<Ranked<W>*>(r.spare)[shared.start + kept] = Ranked<W>::of(taken.score, taken.index);
      static_cast<W*>(const_cast<void*>(r.scores))[taken.index] = taken.score;
    } else {
      p.keep[kept] = taken.index, static_cast<W*>(p.new_scores)[kept] = taken.score;
    }
  }
  if (threadIdx.x == 0)
    shares.owners ? void(shared.filled = atomicAdd(r.sizes, unsigned(kept))) : void(*p.kept = kept);
  __syncthreads();
  for (int64_t i = threadIdx.x; shares.owners && i < kept; i += kSelectThreads)
    static_cast<Ranked<W>*>(r.items)[shared.filled + i] = static_cast<Ranked<W>*>(r.spare)[shared.start + i];
}

template <class W>
__global__ void soft_nms_forward_write(const __grid_constant__ SoftNms p, const __grid_constant__ Ranking r) {
  const int64_t i = flat_thread(), kept = lesser<int64_t>(*r.sizes, p.max_output);
  if (i == 0) *p.kept = kept;
  if (i >= kept) return;
  const int index = static_cast<const Ranked<W>*>(r.items)[i].index();
  p.keep[i] = index, static_cast<W*>(p.new_scores)[i] = static_cast<const W*>(r.scores)[index];
}

template <class W>
void by_components(const SoftNms& p, const Queue& queue) {
  Ranking r{p.dtype, nullptr, 1, p.count, 1, {0, static_cast<unsigned>(p.count)}, {}, {}, {}};
  Components components;
  Shares shares;
  Zeroed zeroed;
  uint32_t* owners;
  const auto lay_out = [&](void* memory) {
    Arena arena(memory);
    r.sizes = arena.take<unsigned>(1), shares.used = arena.take<unsigned>(1);
    components.links = arena.take<int32_t>(p.count);
    zeroed = arena.all_so_far();
    shares.owners = owners = arena.take<uint32_t>(p.count);
    shares.candidates = arena.take<Candidate<W>>(p.count);
    r.scores = arena.take<W>(p.count);
    r.take_items(arena);
    return arena.bytes();
  };
  lay_out(queue.allocate(lay_out(nullptr)));
  const int64_t tiles = ceil_div<int64_t>(p.count, kTile);
  const int sms = device_attribute(cudaDevAttrMultiProcessorCount);
  const auto blocks = static_cast<unsigned>(lesser<int64_t>(ceil_div<int64_t>(p.count, 16), 2 * sms));
  clear(zeroed, queue);
  launch(soft_nms_forward_components<W>, lesser(tiles * (tiles / 2 + 1), kMostBlocksPerSm * sms), kTile,
         queue, p, components);
  launch(soft_nms_forward_assign<W>, tiles, kTile, queue, p, components, blocks, owners);
  launch(soft_nms_forward_select<W>, blocks, kSelectThreads, queue, p, shares, r);
  sort_lists(r, {}, queue);
  launch(soft_nms_forward_write<W>, ceil_div<int64_t>(p.max_output, kTile), kTile, queue, p, r);
}

// A single block goes through the boxes once for each output, whereas finding the components compares every
// pair.
bool components_are_faster(const SoftNms& p) {
  const int64_t rounds = ceil_div<int64_t>(p.count, kSelectThreads);
  return p.max_output * rounds > tuning::kSoftNmsOneBlockMaxSteps &&
         p.max_output * device_attribute(cudaDevAttrMultiProcessorCount) >
             tuning::kSoftNmsComponentCost * rounds;
}

}  // namespace

void soft_nms(const SoftNms& p, const Queue& queue) {
  with_work_type(p.dtype, [&](auto zero) {
    using W = decltype(zero);
    // Scores that rise are not selected in their final order.
    if (components_are_faster(p) && !Decay<W>::of(p).scores_may_rise()) return by_components<W>(p, queue);
    const Shares shares{nullptr, nullptr, queue.allocate(p.count * sizeof(Candidate<W>))};
    launch(soft_nms_forward_select<W>, 1, kSelectThreads, queue, p, shares, Ranking{});
  });
}

}  // namespace roiops::cuda
