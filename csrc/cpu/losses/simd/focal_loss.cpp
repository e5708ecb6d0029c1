// Vectors run across the ends of rows, so that few classes fill them too. For that, each logit's sign and
// weight are first written out, a chunk at a time.
#include "common/losses/focal_loss.h"

#include "cpu/simd/vector.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

constexpr int kChunk = 1024;

template <class T, bool kDerivative>
void focal_elements(const FocalLoss& p, int64_t begin, int64_t end) {
  using W = Work<T>;
  const auto focal = Focal<W, Lanes<std::make_unsigned_t<Integer<W>>, W>, Vector<W>>::of(p.gamma, p.alpha);
  W signs[kChunk], weights[kChunk];
  for (; begin < end; begin += kChunk) {
    const int count = lesser<int64_t>(end - begin, kChunk);
    for (int i = 0; i < count; i += kLanes<W>) store(signs + i, splat<Vector<W>>(W(-1)));
    int64_t row = begin / p.classes;
    for (int first = row * p.classes - begin; first < count; first += p.classes, ++row) {
      const int64_t label = p.labels[row];
      const int from = greater(first, 0), to = lesser(first + p.classes, count);
      if (label >= from - first && label < to - first) signs[first + label] = 1;
      if (!p.weights) continue;
      const W weight = p.weight<T>(label);
      for (int i = from; i < to; ++i) weights[i] = weight;
    }
    const T* const logits = static_cast<const T*>(p.logits) + begin;
    T* const out = static_cast<T*>(p.out) + begin;
    for (int i = 0; i < count; i += kLanes<W>) {
      Vector<W> found = focal.template at<kDerivative>(load_up_to(logits + i, count - i), load(signs + i));
      if (p.weights) found *= load_up_to(weights + i, count - i);
      store_up_to(out + i, found, count - i);
    }
  }
}

void elements(const FocalLoss& p, int64_t begin, int64_t end) {
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    (p.derivative ? focal_elements<T, true> : focal_elements<T, false>)(p, begin, end);
  });
}

}  // namespace

extern const FocalKernels kFocal{elements};

}  // namespace roiops::cpu::ROIOPS_ISA
