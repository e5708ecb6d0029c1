// The sigmoid focal loss of each logit, or its derivative. Both are built from e^-|logit|, so neither
// overflows nor saturates, and they have the same bits on every device.
#pragma once

#include "common/devices.h"
#include "common/exponential.h"

namespace roiops {

constexpr int kMaxFocalClasses = 1 << 24;

struct FocalLoss {
  DType dtype;
  const void* logits;     // dense [rows, classes], as is `out`
  const int64_t* labels;  // [rows]. In a row whose label is not a column, every class is negative.
  const void* weights;    // [weight_count] or null. A row has the weight of its label, which must have one.
  bool wide_weights;      // whether they are in the working precision, or else in `dtype`
  int64_t rows, weight_count;
  int classes;
  double gamma, alpha;
  bool derivative;
  void* out;

  ROIOPS_INLINE bool has_weight(int64_t label) const { return label >= 0 && label < weight_count; }

  template <class T>
  ROIOPS_INLINE Work<T> weight(int64_t label) const {
    return wide_weights ? static_cast<const Work<T>*>(weights)[label]
                        : widen(static_cast<const T*>(weights)[label]);
  }
};

// V is W or a CPU vector of it, and Bits is unsigned and as wide.
template <class W, class Bits, class V>
struct Focal {
  W gamma, positive_share, negative_share;

  static ROIOPS_INLINE Focal of(double gamma, double alpha) { return {W(gamma), W(alpha), W(1 - alpha)}; }

  // `sign` is 1 for the label's class and -1 for the others.
  template <bool kDerivative>
  ROIOPS_INLINE V at(V logit, V sign) const {
    const V right = logit * sign, zero{}, one = W(1) - zero;  // the logit of the right answer
    const V odds = exp_of_negative<W, Bits>(lesser(right, -right));
    const V inverse = one / ((odds + W(1)) * (odds + W(2)));  // one division serves both quotients
    const V likelier = (odds + W(2)) * inverse, rarer = odds * likelier;
    const V log_sum = twice_atanh(odds * (odds + W(1)) * inverse);  // ln(1 + odds)
    const V entropy = greater(-right, zero) + log_sum, miss = right > 0 ? rarer : likelier;
    V focus = miss * miss;
    if (gamma != 2) {
      // The bound keeps an infinite logit from meeting a gamma of 0.
      const V surprise = lesser(greater(right, zero) + log_sum, W(1e30) - zero);
      focus = exp_of_negative<W, Bits>(surprise * lesser(gamma, -gamma));
      if (gamma < 0) focus = one / focus;
    }
    const V scale = focus * (sign > 0 ? positive_share - zero : negative_share - zero);
    if constexpr (!kDerivative) return scale * entropy;
    // Beyond this bound `hit` is 0, and must not meet an infinity.
    const V hit = right > 0 ? likelier : rarer, bounded = lesser(entropy, W(1000) - zero);
    return -sign * scale * (miss + gamma * hit * bounded);
  }

 private:
  // For x from 0 to 1/3.
  static ROIOPS_INLINE V twice_atanh(V x) { return x * series<1, sizeof(W) == 8 ? 31 : 13>(x * x); }

  template <int kPower, int kLast>
  static ROIOPS_INLINE V series(V square) {
    if constexpr (kPower == kLast) {
      return W(2. / kPower) - V{};
    } else {
      return series<kPower + 2, kLast>(square) * square + W(2. / kPower);
    }
  }
};

namespace cpu {
void sigmoid_focal_loss(const FocalLoss& p, int threads);

struct FocalKernels {
  void (*elements)(const FocalLoss& p, int64_t begin, int64_t end);
};
}  // namespace cpu

namespace cuda {
void sigmoid_focal_loss(const FocalLoss& p, Stream stream);
}  // namespace cuda

}  // namespace roiops
