// The inner loops of Soft-NMS.
#include "cpu/boxes/simd/boxes.h"
#include "cpu/nms/soft_nms_kernels.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

template <class E, int kCount, class V, class Join>
ROIOPS_INLINE E fold(V all, Join join) {
  if constexpr (kCount == 2) {
    return join(E{all[0]}, E{all[1]});
  } else {
    typename VectorOf<E, kCount / 2>::type halves[2];
    memcpy(halves, &all, sizeof all);
    return fold<E, kCount / 2>(join(halves[0], halves[1]), join);
  }
}

template <class W>
void decay(const SoftCandidates<W>& candidates, int32_t at, ClassRange members, const int32_t* vectors,
           int32_t count) {
  using Places = Lanes<Integer<W>, W>;
  const SoftCandidates<W> f = candidates;
  const auto box = in_every_lane<W>({f.boxes.x1[at], f.boxes.y1[at], f.boxes.x2[at], f.boxes.y2[at]});
  Places lanes{};
  for (int lane = 0; lane < kLanes<W>; ++lane) lanes[lane] = lane;
  for (int32_t i = 0; i < count; ++i) {
    const int32_t first = vectors[i] * kLanes<W>;
    const Vector<W> overlap = iou(box, load_boxes(f.boxes, first)), scores = load(f.scores + first);
    const Vector<W> factor = f.decay.template factor<Lanes<std::make_unsigned_t<Integer<W>>, W>>(overlap);
    const Vector<W> decayed = lanes >= members.begin - first ? scores * factor : scores;
    store(f.scores + first, lanes < members.end - first ? decayed : scores);
  }
}

template <class W>
SortKey<W> best(const SoftCandidates<W>& candidates, int32_t vector) {
  using Indices = Lanes<Integer<W>, W>;
  const Vector<W> scores = load(candidates.scores + vector * kLanes<W>);
  const W least = candidates.decay.score_threshold;
  const W top = fold<W, kLanes<W>>(greater(splat<Vector<W>>(least), scores),
                                   [](auto a, auto b) { return greater(a, b); });
  if (!(top > least)) return sort_key(W(NAN), 0);
  const Indices indices = load_bits<Indices>(candidates.indices + vector * kLanes<W>);
  return sort_key(top, fold<Integer<W>, kLanes<W>>(scores == top ? indices : Indices{} + INT32_MAX,
                                                   [](auto a, auto b) { return lesser(a, b); }));
}

}  // namespace

extern const SoftNmsKernels<float> kSoftNmsOfFloat{decay<float>, best<float>};
extern const SoftNmsKernels<double> kSoftNmsOfDouble{decay<double>, best<double>};

}  // namespace roiops::cpu::ROIOPS_ISA
