// Exact greedy NMS in one launch, by the tests in suppress_rules.cuh. The sorted candidates go in chunks of
// 1024. Many blocks compare a chunk with itself and with the boxes kept so far, and then one block decides
// it. The next chunk is compared meanwhile, with all but the boxes that this one will keep. So scratch memory
// is two chunks' worth, and the work ends with the chunk that fills the output.
//
// An image's tasks are numbered: chunk 0's comparisons, its decision, chunk 1's comparisons, and so on.
// Blocks take numbers from a counter, and a task waits only for lower ones. Those are held by blocks that are
// already running, so nothing can deadlock, however few blocks fit on the GPU and whichever start first.
//
// Results pass between blocks as in a grid-wide barrier. The writers meet at __syncthreads, then one fences
// and signals; one reader polls and fences, then the readers meet. They load past L1, which is not coherent.
#include "cuda/nms/suppress.cuh"
#include "cuda/nms/suppress_rules.cuh"

namespace roiops::cuda {
namespace {

// A chunk is four groups, and a group has a candidate for each thread of a block.
constexpr int kGroup = kStaged, kGroupWords = kGroup / kWarp, kGroups = 4, kChunk = kGroups * kGroup;
constexpr int kChunkTasks = 128;
constexpr int kFinished = INT32_MAX;  // in place of the number of chunks decided
static_assert(sizeof(ImageState::dropped) * 8 == kChunk && kGroupWords == 8);

ROIOPS_INLINE int groups_in_chunk(int64_t count) {
  return ceil_div(static_cast<int>(lesser<int64_t>(count, kChunk)), kGroup);
}

// A chunk's overlaps are a triangle of bits. Each group has, for itself and each earlier group, 8 words for
// each of its candidates, with the candidates innermost.
ROIOPS_INLINE constexpr int words_before(int group) { return group * (group + 1) / 2 * kGroupWords * kGroup; }

using Words = Pack<uint32_t, kGroupWords>;  // a bit for each candidate of a group

template <class Term>
__device__ __forceinline__ int sum_of(Term term) {
  return ((term(0) + term(1)) + (term(2) + term(3))) + ((term(4) + term(5)) + (term(6) + term(7)));
}

template <class Rule>
struct Plan {
  Ordering ordering;
  ImageState* states;
  uint32_t* overlaps;
  int64_t overlap_words;
  int share_bits;  // 2^this tasks divide one group's comparisons among them
  Rule rule;
};

template <class Rule>
struct Shared {
  typename Rule::Staged staged;
  Words guesses[2];
  uint64_t message;
};

struct Progress {
  int decided, kept;
};

// A block's view of its image. The whole block must call `stage` and the methods after it together.
template <class Rule>
struct Worker {
  using Entry = typename Rule::Entry;
  const Nms& p;
  const Plan<Rule>& plan;
  Shared<Rule>& shared;
  int64_t image;
  unsigned count;

  __device__ __forceinline__ ImageState& state() const { return plan.states[image]; }
  __device__ __forceinline__ int64_t* keep() const { return p.keep + image * p.max_output; }
  __device__ __forceinline__ int tasks_per_chunk() const { return groups_in_chunk(count) << plan.share_bits; }

  // Bit j of [word * kGroup] says that the chunk's candidate 32 * word + j comes before this thread's and
  // overlaps it too much. The word of the thread's own warp is moved to the end of its group, so that every
  // thread finds it in the same place.
  __device__ __forceinline__ uint32_t* overlaps(int chunk, int group) const {
    return plan.overlaps + image * plan.overlap_words + chunk % 2 * words_before(kGroups) +
           words_before(group) + threadIdx.x;
  }

  // Returns the index of the box at this place in the order, or -1 past the last.
  __device__ __forceinline__ int candidate(unsigned place) const {
    if (place >= count) return -1;
    if (!plan.ordering.order) return place;
    return static_cast<int>(plan.ordering.order[(image * p.count + place) * plan.ordering.order_step] &
                            INT32_MAX);
  }

  __device__ __forceinline__ Entry entry(int index) const {
    if (index < 0) return {};
    return plan.rule.entry(p, image, index);
  }

  template <bool kOneIsEnough>
  __device__ __forceinline__ uint32_t overlaps_with(const Entry& mine, int first, int size,
                                                    uint32_t wanted) const {
    return plan.rule.template overlaps_with<kOneIsEnough>(mine, shared.staged, first, size, wanted,
                                                          plan.rule.has_labels(p));
  }

  // Puts each thread's box in shared memory.
  __device__ __forceinline__ void stage(const Entry& entry) const {
    __syncthreads();
    shared.staged.put(threadIdx.x, entry);
    __syncthreads();
  }

  template <class Read>
  __device__ __forceinline__ uint64_t from_one_thread(Read read) const {
    __syncthreads();
    if (threadIdx.x == 0) shared.message = read();
    __syncthreads();
    return shared.message;
  }

  __device__ __forceinline__ unsigned take_ticket() const {
    return static_cast<unsigned>(from_one_thread([&] { return atomicAdd(&state().tickets, 1u); }));
  }

  // Waits for that many chunks to be decided and tasks to be done, or for the image to be finished.
  __device__ __forceinline__ Progress wait_for(int decided, unsigned compared = 0) const {
    const uint64_t progress = from_one_thread([&] {
      const volatile ImageState& live = state();
      uint64_t seen = 0;
      while (static_cast<int>(seen >> 32) < decided) seen = live.progress;
      while (compared && seen >> 32 != kFinished && live.compared < compared) continue;
      __threadfence();
      return seen;
    });
    return {static_cast<int>(progress >> 32), static_cast<int>(progress & INT32_MAX)};
  }

  // Compares a group with one share of the earlier candidates of its chunk and of the kept boxes: every
  // `shares`-th word of the first and box of the second. Returns false if the image is finished.
  __device__ __forceinline__ bool compare(int chunk, int group, int share) const {
    const unsigned begin = chunk * kChunk, group_begin = begin + group * kGroup;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, own_word = group * kGroupWords + warp;
    const bool has_any = group_begin + warp * kWarp < count;
    const int shares = 1 << plan.share_bits, words = group_begin < count ? (group + 1) * kGroupWords : 0;
    const auto of_word = [&](int word) { return word < words ? candidate(begin + word * kWarp + lane) : -1; };
    const int index = candidate(group_begin + threadIdx.x), first_other = of_word(share + warp * shares);
    const Entry mine = entry(index);
    Entry other = entry(first_other);
    shared.staged.hold(mine);

    Progress progress{};
    if (chunk > 1) progress = wait_for(chunk - 1);  // which frees this half of the overlaps
    if (progress.decided == kFinished) return false;
    for (int word = share; word < words;) {
      stage(other);
      for (int first = 0; first < kGroup && word < words; first += kWarp, word += shares) {
        if (!has_any) continue;
        uint32_t* row = overlaps(chunk, group);
        const int size = word > own_word ? 0 : lesser<unsigned>(count - begin - word * kWarp, kWarp);
        const uint32_t bits =
            overlaps_with<false>(mine, first, size, word == own_word ? (1u << lane) - 1 : kAllLanes);
        if (word < words - 1) row[word * kGroup] = word < own_word ? bits : 0;
        if (word == own_word) row[(words - 1) * kGroup] = bits;
      }
      other = entry(of_word(word + warp * shares));
    }

    bool dropped = false;
    for (int done = 0;;) {
      const int known = words ? (progress.kept + (shares - 1u - share)) >> plan.share_bits : 0;
      while (done < known) {
        const int size = lesser(known - done, kGroup);
        const int64_t place = int64_t{done + threadIdx.x} * shares + share;
        stage(entry(static_cast<int>(threadIdx.x) < size ? static_cast<int>(__ldcg(keep() + place)) : -1));
        for (int first = 0; first < size && has_any && !dropped; first += kWarp) {
          dropped = overlaps_with<true>(mine, first, lesser(size - first, kWarp), kAllLanes);
        }
        done += size;
      }
      if (progress.decided == chunk) break;
      progress = wait_for(chunk);
      if (progress.decided == kFinished) return false;
    }
    const uint32_t bits = __ballot_sync(kAllLanes, dropped);
    if (lane == 0 && bits) atomicOr(state().dropped + own_word, bits);
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&state().compared, 1u);
    }
    return true;
  }

  // The overlaps of this thread's candidate in one group with the candidates of another.
  __device__ __forceinline__ Words fetch(const uint32_t* chunk_overlaps, int group, int other,
                                         bool exists) const {
    const uint32_t* first = chunk_overlaps + words_before(group) + other * kGroupWords * kGroup;
    Words words{};
    if (exists) each<kGroupWords>([&](int w) { words.at[w] = __ldcg(first + w * kGroup); });
    return words;
  }

  // Returns the candidates of a group that are kept. The greedy result is the one set in which a candidate is
  // kept exactly when no earlier member overlaps it, so this iterates to that fixed point. Each round of the
  // block settles at least one more warp, and each round of a warp one more lane, but real boxes need only a
  // few.
  __device__ __forceinline__ Words settle(const Words& row, bool alive, int& buffer) const {
    constexpr int kLast = kGroupWords - 1;
    Words guess{};
    uint32_t own = __ballot_sync(kAllLanes, alive), neighbours = 0;
    for (;;) {
      const bool open = alive && !neighbours;
      for (uint32_t before = ~own; own != before;) {
        before = own;
        own = __ballot_sync(kAllLanes, open && !(row.at[kLast] & before));
      }
      buffer ^= 1;  // two arrays, so that a round needs one barrier
      if (threadIdx.x % kWarp == 0) shared.guesses[buffer].at[threadIdx.x / kWarp] = own;
      __syncthreads();
      const Words next = shared.guesses[buffer];
      const uint32_t changes = any_of([&](int w) { return w < kLast ? next.at[w] ^ guess.at[w] : 0; });
      neighbours = any_of([&](int w) { return w < kLast ? next.at[w] & row.at[w] : 0; });
      if (!changes) return next;  // no warp depends on the last
      guess = next;
    }
  }

  // Decides a chunk, group by group. Returns false if the image is finished.
  __device__ __forceinline__ bool decide(int chunk) const {
    const unsigned begin = chunk * kChunk;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    int indices[kGroups];
    uint32_t out[kGroups];  // nonzero for a candidate that cannot be kept
#pragma unroll
    for (int g = 0; g < kGroups; ++g) indices[g] = candidate(begin + g * kGroup + threadIdx.x);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      out[g] =
          indices[g] < 0 || (plan.ordering.present && !plan.ordering.present[image * p.count + indices[g]]);
    }
    const uint32_t* rows = overlaps(chunk, 0);
    const Progress progress = wait_for(chunk, (chunk + 1) * tasks_per_chunk());
    if (progress.decided == kFinished) return false;
    Words row = fetch(rows, 0, 0, !out[0]);
    uint32_t dropped[kGroups];
    each<kGroups>([&](int g) { dropped[g] = __ldcg(state().dropped + g * kGroupWords + warp); });

    const int most = static_cast<int>(lesser<int64_t>(p.max_output, count));
    int kept = progress.kept, buffer = 0;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      if (g && (kept >= most || begin + g * kGroup >= count)) break;
      // What the later groups need is on its way while this one is settled.
      Words later[kGroups], next_row{};
#pragma unroll
      for (int h = g + 1; h < kGroups; ++h) later[h] = fetch(rows, h, g, indices[h] >= 0);
      if (g + 1 < kGroups) next_row = fetch(rows, g + 1, g + 1, indices[g + 1] >= 0);
      const Words winners = settle(row, !(out[g] | (dropped[g] >> lane & 1)), buffer);
      const uint32_t of_warp = shared.guesses[buffer].at[warp];
      int counts[kGroupWords];
      each<kGroupWords>([&](int w) { counts[w] = __popc(winners.at[w]); });
      const int place = kept + __popc(of_warp & ((1u << lane) - 1)) +
                        sum_of([&](int w) { return w < warp ? counts[w] : 0; });
      kept += sum_of([&](int w) { return counts[w]; });
#pragma unroll
      for (int h = g + 1; h < kGroups; ++h) {
        out[h] |= any_of([&](int w) { return later[h].at[w] & winners.at[w]; });
      }
      if (of_warp >> lane & 1 && place < most) keep()[place] = indices[g];
      row = next_row;
    }

    const bool finished = kept >= most || begin + kChunk >= count;
    if (warp == 0) state().dropped[lane] = 0;
    __syncthreads();
    if (threadIdx.x == 0) {
      if (finished) p.kept[image] = lesser(kept, most);
      __threadfence();
      volatile ImageState& live = state();
      live.progress = static_cast<uint64_t>(finished ? kFinished : chunk + 1) << 32 | kept;
    }
    return !finished;
  }
};

template <class Rule>
__global__ void __launch_bounds__(kGroup, 2)
    nms_forward_suppress(const __grid_constant__ Nms p, const __grid_constant__ Plan<Rule> plan) {
  ROIOPS_SHARED(Shared<Rule>, shared);
  const unsigned image = blockIdx.x % static_cast<unsigned>(p.images);
  const unsigned count = plan.ordering.sizes ? plan.ordering.sizes[image] : static_cast<unsigned>(p.count);
  const Worker<Rule> worker{p, plan, shared, image, count};
  for (bool more = true; more;) {
    const unsigned ticket = worker.take_ticket(), tasks = worker.tasks_per_chunk();
    const unsigned chunk = ticket / (tasks + 1), task = ticket % (tasks + 1);
    // Chunk 0 is decided even if it is empty, which writes the count.
    if (chunk && chunk >= ceil_div<unsigned>(count, kChunk)) return;
    more = task == tasks
               ? worker.decide(chunk)
               : worker.compare(chunk, task >> plan.share_bits, task & ((1 << plan.share_bits) - 1));
  }
}

// A chunk of all the images gets about a task for each multiprocessor of a large GPU. With more tasks than
// can run at once, the last would only start after the decision that the first are waiting for.
int share_bits_for(const Nms& p) {
  const int64_t useful =
      lesser(2 * ceil_div<int64_t>(p.count, kWarp) - 1, kChunkTasks / (p.images * groups_in_chunk(p.count)));
  int bits = 0;
  while (2 << bits <= useful) ++bits;
  return bits;
}

template <template <class> class Rule, class Settings>
void suppress_by(const Settings& settings, const Nms& p, const Ordering& ordering, ImageState* states,
                 uint32_t* overlaps, Stream stream) {
  const int share_bits = share_bits_for(p);
  const int64_t blocks_per_image =
      (p.count > kChunk ? 2 : 1) * ((groups_in_chunk(p.count) << share_bits) + 1);
  with_work_type(p.box_dtype, [&](auto zero) {
    using R = Rule<decltype(zero)>;
    const Plan<R> plan{ordering, states, overlaps, overlap_words(p.count), share_bits, R::of(settings)};
    launch(nms_forward_suppress<R>, p.images * blocks_per_image, kGroup, stream, p, plan);
  });
}

}  // namespace

int64_t overlap_words(int64_t count) {
  return (count > kChunk ? 2 : 1) * words_before(groups_in_chunk(count));
}

void suppress(const Nms& p, const Ordering& ordering, ImageState* states, uint32_t* overlaps, Stream stream) {
  suppress_by<UprightRule>(p.iou_threshold, p, ordering, states, overlaps, stream);
}

void suppress_rotated(const Nms& p, const Ordering& ordering, ImageState* states, uint32_t* overlaps,
                      Stream stream) {
  suppress_by<RotatedRule>(p.iou_threshold, p, ordering, states, overlaps, stream);
}

void suppress_pairs(const Nms& p, const SelectDetections& source, const Ordering& ordering,
                    ImageState* states, uint32_t* overlaps, Stream stream) {
  suppress_by<PairRule>(source, p, ordering, states, overlaps, stream);
}

}  // namespace roiops::cuda
