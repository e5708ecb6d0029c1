// Exact greedy NMS in chunks of 1024 candidates, by falling score. For each chunk, the whole grid compares
// the candidates with each other and with the boxes kept so far, and then one block decides them. Scratch
// memory is one chunk's worth, no block waits for another, and the count of kept boxes stays on the device,
// where it makes the remaining launches return at once when the output is full.
#include "cuda/launch.cuh"

namespace roiops::cuda {
namespace {

constexpr int kChunk = 1024, kChunkWords = kChunk / kWarp;
constexpr int kCompareThreads = 128;
constexpr int kMaxKeptSlices = 256;  // more blocks than these would not fit on a GPU at once

struct Scratch {
  // Bit j of [w][i] says that candidate 32w + j comes before candidate i and overlaps it too much.
  uint32_t overlaps[kChunkWords][kChunk];
  uint32_t dropped[kChunk];  // by a box of an earlier chunk
};

struct Chunk {
  const int64_t* candidates;
  int count;
  bool first;  // nothing is kept yet, and neither `dropped` nor `kept` has been written
  Scratch* scratch;
  int64_t* kept;
};

template <class S>
__global__ void nms_forward_rank_keys(const S* scores, int64_t count, RankKey<S>* keys) {
  if (flat_thread() < count) keys[flat_thread()] = rank_key(scores[flat_thread()]);
}

template <class W>
struct alignas(16) Entry {
  Box<W> box;
  int64_t label;
};

template <class W>
struct Slice {
  Entry<W> entries[kWarp];
};

template <class W>
__device__ __forceinline__ Entry<W> entry_of(const Nms& p, int64_t index) {
  return {proper_or_point(static_cast<const Box<W>*>(p.boxes)[index]), p.classes ? p.classes[index] : 0};
}

// A bit for each of the first `count` (up to 32) of `indices` that overlaps `mine` too much. The whole block
// must call it.
template <class W>
__device__ __forceinline__ uint32_t overlaps_with(const Nms& p, const Entry<W>& mine, const int64_t* indices,
                                                  int64_t count, Slice<W>& slice) {
  if (threadIdx.x < kWarp)
    slice.entries[threadIdx.x] = threadIdx.x < count ? entry_of<W>(p, indices[threadIdx.x]) : Entry<W>{};
  __syncthreads();
  const W threshold = W(p.iou_threshold);
  uint32_t bits = 0;
#pragma unroll 8
  for (int j = 0; j < kWarp; ++j) {
    // Most pairs are far from the threshold, and a product with some margin spares them the division.
    const Box<W> other = slice.entries[j].box;
    const W shared = intersection(mine.box, other);
    if (shared > 0 && shared >= W(0.5) * threshold * area(mine.box) && slice.entries[j].label == mine.label &&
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
__global__ void __launch_bounds__(kCompareThreads) nms_forward_compare(const Nms p, const Chunk chunk) {
  ROIOPS_SHARED(Slice<W>, slice);
  const int64_t kept = chunk.first ? 0 : *chunk.kept;
  if (kept >= p.max_output) return;
  const int tiles = ceil_div(chunk.count, kCompareThreads), words = ceil_div(chunk.count, kWarp);
  const int tile = blockIdx.x % tiles, word = blockIdx.x / tiles, i = tile * kCompareThreads + threadIdx.x;
  if (word < words ? word * kWarp >= (tile + 1) * kCompareThreads : (word - words) * kWarp >= kept) return;
  const Entry<W> mine = i < chunk.count ? entry_of<W>(p, chunk.candidates[i]) : Entry<W>{};
  if (word < words) {
    const uint32_t bits =
        overlaps_with(p, mine, chunk.candidates + word * kWarp, chunk.count - word * kWarp, slice);
    chunk.scratch->overlaps[word][i] = word == i / kWarp ? bits & ((1u << i % kWarp) - 1) : bits;
    return;
  }
  uint32_t bits = 0;
  const int step = (gridDim.x / tiles - words) * kWarp;
  for (int64_t first = (word - words) * kWarp; first < kept; first += step) {
    bits |= overlaps_with(p, mine, p.keep + first, kept - first, slice);
  }
  if (bits) atomicOr(&chunk.scratch->dropped[i], 1u);
}

struct KeptWords {
  uint32_t bits[kChunkWords];
};

// A thread holds one candidate's row of overlaps in registers, and the warps decide their candidates in turn.
__global__ void __launch_bounds__(kChunk) nms_forward_decide(const Nms p, const Chunk chunk) {
  ROIOPS_SHARED(KeptWords, words);
  const int64_t kept = chunk.first ? 0 : *chunk.kept;
  if (kept >= p.max_output) return;
  const int i = threadIdx.x, lane = i % kWarp, warp = i / kWarp, warps = blockDim.x / kWarp;
  bool alive = i < chunk.count && (chunk.first || !chunk.scratch->dropped[i]);
  chunk.scratch->dropped[i] = 0;
  uint32_t row[kChunkWords];
#pragma unroll
  for (int w = 0; w < kChunkWords; ++w) row[w] = alive && w <= warp ? chunk.scratch->overlaps[w][i] : 0;

  int ahead = 0;  // kept candidates of this chunk before this one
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
    const uint32_t bits = words.bits[w];
    alive = alive && !(row[w] & bits);
    ahead += w < warp ? __popc(bits) : w == warp ? __popc(bits & ((1u << lane) - 1)) : 0;
  }
  if (alive && kept + ahead < p.max_output) p.keep[kept + ahead] = chunk.candidates[i];
  if (threadIdx.x + 1 == blockDim.x) *chunk.kept = lesser(kept + ahead + alive, p.max_output);
}

}  // namespace

void nms_rank_keys(DType dtype, const void* scores, int64_t count, void* keys, Stream stream) {
  with_work_type(dtype, [&](auto zero) {
    using S = decltype(zero);
    launch(nms_forward_rank_keys<S>, ceil_div<int64_t>(count, 256), 256, stream,
           static_cast<const S*>(scores), count, static_cast<RankKey<S>*>(keys));
  });
}

size_t nms_scratch_bytes() { return sizeof(Scratch); }

void nms(const Nms& p, const int64_t* order, void* scratch, int64_t* kept, Stream stream) {
  const auto compare =
      p.box_dtype == DType::kFloat64 ? nms_forward_compare<double> : nms_forward_compare<float>;
  for (int64_t begin = 0; begin < p.count; begin += kChunk) {
    const int count = static_cast<int>(lesser<int64_t>(kChunk, p.count - begin)),
              words = ceil_div(count, kWarp);
    const Chunk chunk{order + begin, count, begin == 0, static_cast<Scratch*>(scratch), kept};
    const int64_t kept_slices =
        lesser<int64_t>(ceil_div<int64_t>(lesser(begin, p.max_output), kWarp), kMaxKeptSlices);
    launch(compare, ceil_div(count, kCompareThreads) * (words + kept_slices), kCompareThreads, stream, p,
           chunk);
    launch(nms_forward_decide, 1, words * kWarp, stream, p, chunk);
  }
}

}  // namespace roiops::cuda
