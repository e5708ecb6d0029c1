// paste_masks resizes each mask into its box. A mask first gains a border of zeros, one cell wide, and its
// box grows to match.
#pragma once

#include "common/boxes/box.h"

namespace roiops {

// No size is 0.
struct PasteMasks {
  DType dtype, box_dtype;
  const void *masks, *boxes;  // [count, side, side] and [count, 4]
  int64_t count;
  int side, height, width;
  void* out;  // [count, height, width]
};

// A pixel blends the mask's cells `cell` and `cell + 1`. Those outside the mask are 0.
template <class W>
struct Blend {
  int cell;
  W share;  // of the second

  template <class V>
  ROIOPS_INLINE V of(V first, V second) const {
    return first * (W(1) - share) + second * share;
  }
};

// A box along one axis of the image.
template <class W>
struct ResizedAxis {
  int64_t origin;  // the pixel where the grown box starts
  int begin, end;  // the image's pixels that it covers
  W cells_per_pixel;

  template <class B>
  static ROIOPS_INLINE ResizedAxis between(B low, B high, int side, int pixels) {
    const B centre = (high + low) * B(0.5), reach = (high - low) * B(0.5) * B((side + 2.0) / side);
    if (!is_finite(centre + reach) || !is_finite(centre - reach)) return {};
    const auto pixel = [](B place) { return static_cast<int64_t>(clamp(place, B(-0x1p60), B(0x1p60))); };
    const int64_t first = pixel(centre - reach), end = pixel(centre + reach) + 1;
    if (end <= first) return {};
    return {first, static_cast<int>(clamp<int64_t>(first, 0, pixels)),
            static_cast<int>(clamp<int64_t>(end, 0, pixels)), W(side + 2) / W(end - first)};
  }

  ROIOPS_INLINE bool covers(int pixel) const { return pixel >= begin && pixel < end; }

  ROIOPS_INLINE Blend<W> at(int pixel) const {
    const W place = greater(W(0), cells_per_pixel * (W(pixel - origin) + W(0.5)) - W(0.5));
    const int cell = static_cast<int>(place);
    return {cell - 1, place - W(cell)};
  }
};

template <class T>
struct Pasted {
  using W = Work<T>;
  const T* cells;
  int side;
  ResizedAxis<W> across, down;

  ROIOPS_INLINE Pasted(const PasteMasks& p, int64_t index)
      : cells(static_cast<const T*>(p.masks) + index * p.side * p.side), side(p.side) {
    if (p.box_dtype == DType::kFloat64) {
      place(p, static_cast<const Box<double>*>(p.boxes)[index]);
    } else {
      place(p, static_cast<const Box<float>*>(p.boxes)[index]);
    }
  }

  // Interpolates one row of the mask at a column of the image.
  ROIOPS_INLINE W along(int row, Blend<W> column) const {
    return column.of(cell(row, column.cell), cell(row, column.cell + 1));
  }

 private:
  template <class B>
  ROIOPS_INLINE void place(const PasteMasks& p, Box<B> box) {
    across = ResizedAxis<W>::between(box.x1, box.x2, side, p.width);
    down = ResizedAxis<W>::between(box.y1, box.y2, side, p.height);
  }

  ROIOPS_INLINE W cell(unsigned row, unsigned column) const {
    return greater(row, column) < unsigned(side) ? widen(cells[row * side + column]) : 0;
  }
};

namespace cpu {
void paste_masks(const PasteMasks& p, int threads);

class Scratch;

struct PasteKernels {
  // Writes the image rows from `top` up to `bottom` of one mask.
  void (*rows)(const PasteMasks& p, int64_t index, int top, int bottom, Scratch& scratch);
};
}  // namespace cpu

namespace cuda {
void paste_masks(const PasteMasks& p, Stream stream);
}  // namespace cuda

}  // namespace roiops
