// Turns the samples of a rotated RoI's bins into taps: one weight for each cell that a bin touches. Samples
// lie about a cell apart and touch four cells each, so a bin has less than half as many taps as its samples
// have.
#pragma once

#include "common/pooling/roi_align_rotated.h"
#include "cpu/memory.h"
#include "cpu/simd/vector.h"

namespace roiops::cpu::ROIOPS_ISA {

template <class W>
struct RotatedTap {
  int y, x;
  W weight;  // never 0
};

// The taps of bin `i` are those from starts[i] up to starts[i + 1].
template <class W>
struct RotatedTaps {
  const int* starts;
  const RotatedTap<W>* taps;
};

// Its results last until it is next called. It is out of line, so that all views and element types share it.
template <class W>
class TapLister {
 public:
  // Unless it `merges`, a cell gets a tap from each sample.
  TapLister(const RotatedGrid<W>& grid, int bins_x, bool merges, Scratch& memory)
      : grid_(grid), bins_x_(bins_x), merges_(merges), memory_(memory) {}

  // Whether a whole row of bins can be listed at once. If not, most samples may be far off the map, and
  // `row_of_samples` takes only those that are near.
  ROIOPS_INLINE bool takes_rows_of_bins() const {
    return double(grid_.v.samples) * grid_.u.samples * bins_x_ <= 1 << 14;
  }

  // The bins must have samples.
  __attribute__((noinline)) RotatedTaps<W> row_of_bins(int bin_y) {
    if (!along_) prepare({0, bins_x_}, grid_.v.samples, {0, grid_.u.samples});
    return list(bin_y, {0, grid_.v.samples});
  }

  __attribute__((noinline)) RotatedTaps<W> row_of_samples(int bin_y, int row, int bin_x) {
    static constexpr int kNone[2] = {};
    const Span near = grid_.columns_near(bin_x, grid_.v.position(bin_y, row), grid_.whole_map());
    if (near.empty()) return {kNone, nullptr};
    prepare({bin_x, bin_x + 1}, 1, near);
    return list(bin_y, {row, row + 1});
  }

 private:
  using V = Vector<W>;
  using Tap = RotatedTap<W>;
  static constexpr int L = kLanes<W>;

  // Keeps a number in a plain register. GCC would pair these up in vectors, or branch on them.
  ROIOPS_INLINE static int scalar(int value) {
    asm("" : "+r"(value));
    return value;
  }

  __attribute__((noinline)) void prepare(Span bins, int rows, Span columns) {
    bins_ = bins.size(), across_ = columns.size();
    pitch_ = ceil_div(bins_ * across_, L) * L, plane_ = pitch_ * rows;
    patch_cells_ = merges_ ? 4 * int64_t{rows} * across_ : 0;
    const int64_t numbers = pitch_ + 4 * plane_ + patch_cells_, taps = 4 * plane_;
    along_ = reinterpret_cast<W*>(memory_.hold<char>(numbers * sizeof(W) + taps * sizeof(Tap) +
                                                     (2 * plane_ + bins_ + 1) * sizeof(int)));
    weights_ = along_ + pitch_, patch_ = weights_ + 4 * plane_;
    taps_ = reinterpret_cast<Tap*>(along_ + numbers);
    tops_ = reinterpret_cast<int*>(taps_ + taps), lefts_ = tops_ + plane_, starts_ = lefts_ + plane_;
    memset(patch_, 0, patch_cells_ * sizeof(W));
    store(along_ + pitch_ - L, V{});
    for (int bin = bins.begin, at = 0; bin < bins.end; ++bin) {
      for (int index = columns.begin; index < columns.end; ++index)
        along_[at++] = grid_.u.position(bin, index);
    }
  }

  __attribute__((flatten, noinline)) RotatedTaps<W> list(int bin_y, Span rows) const {
    const TapLister own = *this;  // safe from the stores, so that it can stay in registers
    own.sample(bin_y, rows);
    Tap* end = own.taps_;
    for (int bin = 0; bin < own.bins_; ++bin) {
      own.starts_[bin] = end - own.taps_;
      end = own.merge(int64_t{bin} * own.across_, end);
    }
    own.starts_[own.bins_] = end - own.taps_;
    return {own.starts_, own.taps_};
  }

  // This is RotatedGrid::sample on vectors.
  ROIOPS_INLINE void sample(int bin_y, Span rows) const {
    using Ints = Lanes<int32_t, W>;
    const V zero{}, height = splat<V>(W(grid_.height)), width = splat<V>(W(grid_.width));
    int64_t at = 0;
    for (int row = rows.begin; row < rows.end; ++row) {
      const V v = splat<V>(grid_.v.position(bin_y, row));
      for (int64_t column = 0; column < pitch_; column += L, at += L) {
        const V u = load(along_ + column), raw_y = grid_.y_of(v, u), raw_x = grid_.x_of(v, u);
        const V y = clamp(raw_y, zero, height - 1), x = clamp(raw_x, zero, width - 1);
        const Ints top = __builtin_convertvector(y, Ints), left = __builtin_convertvector(x, Ints);
        const V past_y = y - __builtin_convertvector(top, V), past_x = x - __builtin_convertvector(left, V);
        const V inside = lesser(lesser(raw_y + 1, height - raw_y), lesser(raw_x + 1, width - raw_x));
        const V share = inside >= 0 ? splat<V>(grid_.share) : zero;
        const V upper = (1 - past_y) * share, lower = past_y * share;
        store(weights_ + at, upper * (1 - past_x)), store(weights_ + plane_ + at, upper * past_x);
        store(weights_ + 2 * plane_ + at, lower * (1 - past_x)),
            store(weights_ + 3 * plane_ + at, lower * past_x);
        memcpy(tops_ + at, &top, sizeof top), memcpy(lefts_ + at, &left, sizeof left);
      }
    }
  }

  // Writes the taps of the bin whose first sample is at `first`, and returns their end.
  ROIOPS_INLINE Tap* merge(int64_t first, Tap* out) const {
    // Rounding keeps positions in order along each side, so the corners are the extremes.
    const auto extent = [&](const int* cells) {
      const int *upper = cells + first, *lower = upper + plane_ - pitch_;
      const int a = upper[0], b = upper[across_ - 1], c = lower[0], d = lower[across_ - 1];
      return Span{scalar(lesser(lesser(a, b), lesser(c, d))),
                  scalar(greater(greater(a, b), greater(c, d)) + 2)};
    };
    const auto each_sample = [&](auto visit) {
      const auto body = [&](int64_t at) { visit(scalar(tops_[at]), scalar(lefts_[at]), weights_ + at); };
      if (across_ == 2 && plane_ == 2 * pitch_)
        return body(first), body(first + 1), body(first + pitch_), body(first + pitch_ + 1);
      for (int64_t row = first; row < plane_; row += pitch_) {
        for (int64_t at = row; at < row + across_; ++at) body(at);
      }
    };
    const auto put = [&](int y, int x, W weight) { *out = {y, x, weight}, out += scalar(weight > 0); };
    const Span down = merges_ ? extent(tops_) : Span{}, across = merges_ ? extent(lefts_) : Span{};
    // The commonest bins all get a patch of 3x3, and so loops whose ends the processor can foresee.
    const bool small = greater(down.size(), across.size()) <= 3 && patch_cells_ > 9;
    const int64_t width = small ? 3 : across.size(), cells = down.size() * width;
    if (cells >= patch_cells_) {  // the samples are too far apart to share much
      each_sample([&](int y, int x, const W* weights) {
        put(y, x, weights[0]), put(y, x + 1, weights[plane_]);
        put(y + 1, x, weights[2 * plane_]), put(y + 1, x + 1, weights[3 * plane_]);
      });
      return out;
    }
    each_sample([&](int y, int x, const W* weights) {
      W *upper = patch_ + ((y - down.begin) * width + (x - across.begin)), *lower = upper + width;
      upper[0] += weights[0], lower[0] += weights[2 * plane_];
      *opaque(upper + 1) += weights[plane_], *opaque(lower + 1) += weights[3 * plane_];  // pairs would stall
    });
    if (small) {
      W weights[9];  // read first, or each load would wait to learn where the last tap went
#pragma GCC unroll 9
      for (int i = 0; i < 9; ++i) weights[i] = *opaque(patch_ + i), patch_[i] = 0;
#pragma GCC unroll 9
      for (int i = 0; i < 9; ++i) put(scalar(down.begin + i / 3), scalar(across.begin + i % 3), weights[i]);
      return out;
    }
    int y = down.begin, x = across.begin;
    for (W* cell = patch_; cell != patch_ + cells; ++cell) {
      put(y, x, *cell), *cell = 0;
      const bool wraps = ++x == across.end;
      y = scalar(y + wraps), x = scalar(wraps ? across.begin : x);
    }
    return out;
  }

  RotatedGrid<W> grid_;
  int bins_x_;
  bool merges_;
  Scratch& memory_;
  int bins_ = 0, across_ = 0;                        // in a row of samples, and samples in each of those bins
  int64_t pitch_ = 0, plane_ = 0, patch_cells_ = 0;  // samples in a row and in all, with their padding
  W* along_ = nullptr;                               // u, for each sample of a row
  int *tops_ = nullptr, *lefts_ = nullptr;           // the first of each sample's four cells
  W* weights_ = nullptr;                             // of those cells in row order, a plane apart
  W* patch_ = nullptr;                               // one bin's weights, and zeros between bins
  int* starts_ = nullptr;
  Tap* taps_ = nullptr;
};

}  // namespace roiops::cpu::ROIOPS_ISA
