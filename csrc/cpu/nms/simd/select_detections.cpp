// This is the only read of the scores. It compares each with the threshold to give one bit, with no branch on
// a score, so that loads run far ahead. The few words that have a bit set are examined afterwards, while
// their scores are still in the cache.
#include "common/nms/select_detections.h"
#include "cpu/simd/vector.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

template <class S>
ROIOPS_INLINE uint64_t bits_above(Vector<S> scores, Vector<S> threshold) {
#if defined(__AVX512F__)
  if constexpr (sizeof(S) == 4) return _mm512_cmp_ps_mask(scores, threshold, _CMP_GT_OQ);
  if constexpr (sizeof(S) == 8) return _mm512_cmp_pd_mask(scores, threshold, _CMP_GT_OQ);
#elif defined(__AVX2__)
  if constexpr (sizeof(S) == 4) return uint32_t(_mm256_movemask_ps((__m256)(scores > threshold)));
  if constexpr (sizeof(S) == 8) return uint32_t(_mm256_movemask_pd((__m256d)(scores > threshold)));
#elif defined(__SSE2__) && ROIOPS_VECTOR_BYTES == 16
  if constexpr (sizeof(S) == 4) return uint32_t(__builtin_ia32_movmskps((Vector<S>)(scores > threshold)));
  if constexpr (sizeof(S) == 8) return uint32_t(__builtin_ia32_movmskpd((Vector<S>)(scores > threshold)));
#else
  const auto above = scores > threshold;
  Integer<S> bits = 0;
  for (int lane = 0; lane < kLanes<S>; ++lane) bits |= above[lane] & 1 << lane;
  return bits;
#endif
}

// A short word reads on into the gap after its line, but never past `end`.
template <class T>
ROIOPS_INLINE uint64_t word_above(const T* from, uint32_t size, const T* end, Work<T> threshold) {
  using S = Work<T>;
  const Vector<S> least = splat<Vector<S>>(threshold);
  uint64_t bits = 0;
  if (size == kWordScores) {
#pragma GCC unroll 16
    for (uint32_t i = 0; i < kWordScores; i += kLanes<S>) bits |= bits_above<S>(load(from + i), least) << i;
  } else if (end - from >= size + kLanes<S>) {
    for (uint32_t i = 0; i < size; i += kLanes<S>) bits |= bits_above<S>(load(from + i), least) << i;
  } else {
    for (uint32_t i = 0; i < size; ++i) bits |= uint64_t{widen(from[i]) > threshold} << i;
  }
  return bits;
}

template <class T>
int32_t scan(const Scan& task, void* passed) {
  using S = Work<T>;
  struct Word {
    uint64_t bits;
    const T* scores;
    uint32_t index;
  } words[kScannedWords];
  const ScoreLines lines = task.lines;
  const S threshold = S(task.threshold);
  const uint64_t regardless = threshold != threshold ? ~uint64_t{0} : 0;
  const T* const scores = static_cast<const T*>(task.scores);
  const T* const end = scores + (lines.count - 1) * lines.pitch + lines.length;
  const uint32_t per_line = ceil_div(lines.length, kWordScores);
  uint32_t line = task.first_word / per_line, at = task.first_word % per_line * kWordScores;
  Word* next = words;
  for (uint32_t left = task.words; left; --left) {
    const T* from = scores + line * lines.pitch + at;
    const uint32_t size = lesser(lines.length - at, kWordScores);
    const uint64_t bits = (word_above(from, size, end, threshold) | regardless) & ~uint64_t{0} >> (64 - size);
    *next = {bits, from, line * lines.line_step + at * lines.step};
    next += bits != 0;
    if ((at += size) == lines.length) at = 0, ++line;
  }
  Passed<S>* out = static_cast<Passed<S>*>(passed);
  for (const Word* word = words; word < next; ++word) {
    for (uint64_t bits = word->bits; bits; bits &= bits - 1) {
      const uint32_t i = __builtin_ctzll(bits);
      *out++ = {rank_key(widen(word->scores[i])), static_cast<int32_t>(word->index + i * lines.step)};
    }
  }
  return static_cast<int32_t>(out - static_cast<Passed<S>*>(passed));
}

}  // namespace

extern const ScanKernels kScanKernels{{scan<Half>, scan<BFloat16>, scan<float>, scan<double>}};

}  // namespace roiops::cpu::ROIOPS_ISA
