// Exact greedy NMS in chunks of 1024 candidates, by falling score. For each chunk, the whole grid compares
// the candidates with each other and with the boxes kept so far, and then one block decides them. Scratch
// memory is one chunk's worth, no block waits for another, and the count of kept boxes stays on the device,
// where it makes the remaining launches return at once when the output is full. The images of a
// batch share each launch.
#include "cuda/launch.cuh"

namespace roiops::cuda {
namespace {

constexpr int kChunk = 1024, kChunkWords = kChunk / kWarp;
constexpr int kCompareThreads = 128;
constexpr int kMaxKeptSlices = 256;  // more blocks than these would not fit on a GPU at once

// `pitch` is the most candidates in a chunk, rounded up to whole blocks.
struct Chunk {
  Visits visits;
  int64_t begin;  // before the first chunk, neither `dropped` nor the counts have been written
  int count, pitch;
  uint32_t* scratch;
};

ROIOPS_INLINE int pitch_for(int64_t count) {
  return ceil_div(static_cast<int>(lesser<int64_t>(count, kChunk)), kCompareThreads) * kCompareThreads;
}

ROIOPS_INLINE int64_t words_per_image(int pitch) { return (1 + pitch / kWarp) * pitch; }

// One image's share of a chunk.
struct Part {
  const Nms& p;
  const Chunk& chunk;
  int64_t image;

  __device__ __forceinline__ int64_t kept() const { return chunk.begin ? p.kept[image] : 0; }
  __device__ __forceinline__ int64_t* keep() const { return p.keep + image * p.max_output; }
  // Set for a candidate that a box of an earlier chunk drops.
  __device__ __forceinline__ uint32_t* dropped() const {
    return chunk.scratch + image * words_per_image(chunk.pitch);
  }
  // Bit j of [word * kCompareThreads] says that candidate 32 * word + j comes before candidate i and overlaps
  // it too much. The fixed step makes every offset in a row a constant.
  __device__ __forceinline__ uint32_t* overlaps(int i) const {
    return dropped() + chunk.pitch + i / kCompareThreads * (chunk.pitch / kWarp * kCompareThreads) +
           i % kCompareThreads;
  }

  __device__ __forceinline__ int64_t candidate(int i) const {
    return chunk.visits.order ? chunk.visits.order[image * p.count + chunk.begin + i] : chunk.begin + i;
  }

  __device__ __forceinline__ bool takes_part(int i) const {
    if (chunk.visits.present) return chunk.visits.present[image * p.count + candidate(i)];
    return !has_score_threshold(p) || scores_above_threshold(p, image * p.count + candidate(i));
  }

  // Whether the output is full, or the scores have fallen to the threshold.
  __device__ __forceinline__ bool finished(int64_t kept) const {
    return kept >= p.max_output || (chunk.begin && has_score_threshold(p) && !takes_part(0));
  }
};

template <class S>
__global__ void nms_forward_rank_keys(const S* scores, int64_t count, RankKey<S>* keys) {
  if (flat_thread() < count) keys[flat_thread()] = rank_key(scores[flat_thread()]);
}

template <class W>
struct alignas(16) Entry {
  Box<W> box;
  int64_t label;
  W least;  // an intersection smaller than this cannot pass the threshold, whatever the rounding
};

template <class W>
struct Slice {
  Entry<W> entries[kWarp];
};

template <class W>
__device__ __forceinline__ Entry<W> entry_of(const Part& part, int64_t index) {
  const Nms& p = part.p;
  index += part.image * p.count;
  const Box<W> box = proper_or_point(static_cast<const Box<W>*>(p.boxes)[index]);
  const W least = W(0.99) * W(p.iou_threshold) * area(box);
  return {box, p.classes ? p.classes[index] : 0, least > W(1e-30) ? least : 0};
}

// A bit for each of the boxes index_of(0) to index_of(count - 1), at most 32, that overlaps `mine` too much.
// The whole block must call it.
template <class W, class IndexOf>
__device__ __forceinline__ uint32_t overlaps_with(const Part& part, const Entry<W>& mine, IndexOf index_of,
                                                  int64_t count, Slice<W>& slice) {
  if (threadIdx.x < kWarp) {
    slice.entries[threadIdx.x] = threadIdx.x < count ? entry_of<W>(part, index_of(threadIdx.x)) : Entry<W>{};
  }
  __syncthreads();
  const W threshold = W(part.p.iou_threshold);
  uint32_t bits = 0;
#pragma unroll 8
  for (int j = 0; j < kWarp; ++j) {
    // Most pairs are far from the threshold, and a product with some margin spares them the division.
    const Box<W> other = slice.entries[j].box;
    const W shared = intersection(mine.box, other);
    if (shared > greater(mine.least, slice.entries[j].least) && slice.entries[j].label == mine.label &&
        iou(mine.box, other) > threshold) {
      bits |= 1u << j;
    }
  }
  __syncthreads();
  return bits;
}

// A block compares 128 candidates, a thread each, with slices of 32 boxes in shared memory: one slice of the
// chunk itself, or its share of the kept boxes.
template <class W>
__global__ void __launch_bounds__(kCompareThreads)
    nms_forward_compare(const __grid_constant__ Nms p, const __grid_constant__ Chunk chunk,
                        const int kept_slices) {
  ROIOPS_SHARED(Slice<W>, slice);
  const int tiles = ceil_div(chunk.count, kCompareThreads), words = ceil_div(chunk.count, kWarp);
  const int tile = blockIdx.x % tiles, word = blockIdx.x / tiles % (words + kept_slices);
  const Part part{p, chunk, blockIdx.x / tiles / (words + kept_slices)};
  const int64_t kept = part.kept();
  if (part.finished(kept)) return;
  if (word < words ? word * kWarp >= (tile + 1) * kCompareThreads : (word - words) * kWarp >= kept) return;
  const int i = tile * kCompareThreads + threadIdx.x;
  const Entry<W> mine = i < chunk.count ? entry_of<W>(part, part.candidate(i)) : Entry<W>{};
  if (word < words) {
    const auto candidate = [&](int j) { return part.candidate(word * kWarp + j); };
    const uint32_t bits = overlaps_with(part, mine, candidate, chunk.count - word * kWarp, slice);
    part.overlaps(i)[word * kCompareThreads] = word == i / kWarp ? bits & ((1u << i % kWarp) - 1) : bits;
    return;
  }
  uint32_t bits = 0;
  for (int64_t first = (word - words) * kWarp; first < kept; first += kept_slices * kWarp) {
    bits |= overlaps_with(part, mine, [&](int j) { return part.keep()[first + j]; }, kept - first, slice);
  }
  if (bits) atomicOr(part.dropped() + i, 1u);
}

struct KeptWords {
  uint32_t bits[kChunkWords];
};

// A thread holds one candidate's row of overlaps in registers, and the warps decide their candidates in turn.
__global__ void __launch_bounds__(kChunk)
    nms_forward_decide(const __grid_constant__ Nms p, const __grid_constant__ Chunk chunk) {
  ROIOPS_SHARED(KeptWords, words);
  const Part part{p, chunk, blockIdx.x};
  const int64_t kept = part.kept();
  if (part.finished(kept)) return;
  const int i = threadIdx.x, lane = i % kWarp, warp = i / kWarp, warps = blockDim.x / kWarp;
  uint32_t row[kChunkWords];
  const uint32_t* overlaps = part.overlaps(i);
#pragma unroll
  for (int w = 0; w < kChunkWords; ++w) row[w] = w <= warp ? overlaps[w * kCompareThreads] : 0;
  const int64_t candidate = i < chunk.count ? part.candidate(i) : 0;
  bool alive = i < chunk.count && (!chunk.begin || !part.dropped()[i]) && part.takes_part(i);
  part.dropped()[i] = 0;

#pragma unroll
  for (int w = 0; w < kChunkWords; ++w) {
    if (w >= warps) break;
    if (w == warp) {
      // Each round settles at least one more lane, and most words need two or three.
      uint32_t guess, bits = __ballot_sync(kAllLanes, alive);
      do {
        guess = bits;
        bits = __ballot_sync(kAllLanes, alive && !(row[w] & guess));
      } while (bits != guess);
      if (lane == 0) words.bits[w] = bits;
    }
    __syncthreads();
    alive = alive && !(row[w] & words.bits[w]);
  }
  int ahead = __popc(words.bits[warp] & ((1u << lane) - 1));  // kept candidates of this chunk before this one
  for (int w = 0; w < warp; ++w) ahead += __popc(words.bits[w]);
  if (alive && kept + ahead < p.max_output) part.keep()[kept + ahead] = candidate;
  if (threadIdx.x + 1 == blockDim.x) p.kept[part.image] = lesser(kept + ahead + alive, p.max_output);
}

}  // namespace

void nms_rank_keys(DType dtype, const void* scores, int64_t count, void* keys, Stream stream) {
  with_work_type(dtype, [&](auto zero) {
    using S = decltype(zero);
    launch(nms_forward_rank_keys<S>, ceil_div<int64_t>(count, 256), 256, stream,
           static_cast<const S*>(scores), count, static_cast<RankKey<S>*>(keys));
  });
}

size_t nms_scratch_bytes(int64_t images, int64_t count) {
  return images * words_per_image(pitch_for(count)) * sizeof(uint32_t);
}

void nms(const Nms& p, Visits visits, void* scratch, Stream stream) {
  const auto compare =
      p.box_dtype == DType::kFloat64 ? nms_forward_compare<double> : nms_forward_compare<float>;
  for (int64_t begin = 0; begin < p.count; begin += kChunk) {
    const int count = static_cast<int>(lesser<int64_t>(kChunk, p.count - begin)),
              words = ceil_div(count, kWarp);
    const Chunk chunk{visits, begin, count, pitch_for(p.count), static_cast<uint32_t*>(scratch)};
    const int kept_slices = static_cast<int>(lesser(ceil_div<int64_t>(lesser(begin, p.max_output), kWarp),
                                                    ceil_div<int64_t>(kMaxKeptSlices, p.images)));
    launch(compare, p.images * ceil_div(count, kCompareThreads) * (words + kept_slices), kCompareThreads,
           stream, p, chunk, kept_slices);
    launch(nms_forward_decide, p.images, words * kWarp, stream, p, chunk);
  }
}

}  // namespace roiops::cuda
