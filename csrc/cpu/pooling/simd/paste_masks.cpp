// Two rows of the mask are stretched to the box's width, and serve all the image rows between them.
#include "common/pooling/paste_masks.h"
#include "cpu/memory.h"
#include "cpu/simd/vector.h"

namespace roiops::cpu::ROIOPS_ISA {
namespace {

template <class T>
void paste_rows(const PasteMasks& p, int64_t index, int top, int bottom, Scratch& scratch) {
  using W = Work<T>;
  const Pasted<T> mask(p, index);
  const int left = mask.across.begin, width = mask.across.end - left;
  const int pitch = ceil_div(width, kLanes<W>) * kLanes<W>;
  T* const image = static_cast<T*>(p.out) + index * p.height * p.width;
  T* written = image + int64_t{top} * p.width;
  const auto clear_up_to = [&](T* end) { memset(written, 0, (end - written) * sizeof(T)); };

  W *upper = scratch.hold<W>(2 * size_t(pitch) + 1), *lower = upper + pitch;
  const auto stretch = [&](int row, W* line) {
    for (int x = 0; x < pitch; ++x) line[x] = x < width ? mask.along(row, mask.across.at(left + x)) : 0;
  };
  int held = INT32_MIN;  // the row in `upper`
  for (int y = greater(top, mask.down.begin); y < lesser(bottom, mask.down.end); ++y) {
    const Blend<W> blend = mask.down.at(y);
    if (blend.cell != held) {
      W* const spare = upper;
      upper = lower, lower = spare;
      if (blend.cell != held + 1) stretch(blend.cell, upper);
      stretch((held = blend.cell) + 1, lower);
    }
    T* const out = image + int64_t{y} * p.width + left;
    clear_up_to(out);
    for (int x = 0; x < width; x += kLanes<W>)
      store_up_to(out + x, blend.of(load(upper + x), load(lower + x)), width - x);
    written = out + width;
  }
  clear_up_to(image + int64_t{bottom} * p.width);
}

void rows(const PasteMasks& p, int64_t index, int top, int bottom, Scratch& scratch) {
  with_element_type(p.dtype, [&](auto zero) { paste_rows<decltype(zero)>(p, index, top, bottom, scratch); });
}

}  // namespace

extern const PasteKernels kPaste{rows};

}  // namespace roiops::cpu::ROIOPS_ISA
