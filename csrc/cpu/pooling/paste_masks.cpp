// Threads split the rows of all output images.
#include "common/pooling/paste_masks.h"
#include "cpu/instruction_sets.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(PasteKernels, kPaste, paste_kernels)

void paste_masks(const PasteMasks& p, int threads) {
  parallel_ranges(p.count * p.height, 0.2 * p.width, threads, [&](int64_t begin, int64_t end) {
    Scratch scratch;
    for (int64_t index = begin / p.height; index * p.height < end; ++index) {
      const int64_t top = index * p.height;
      paste_kernels().rows(p, index, greater<int64_t>(begin - top, 0), lesser<int64_t>(end - top, p.height),
                           scratch);
    }
  });
}

}  // namespace roiops::cpu
