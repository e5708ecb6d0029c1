// What passes between `select_detections` and its vector kernel.
#pragma once

#include "common/nms/select_detections.h"
#include "cpu/instruction_sets.h"

namespace roiops::cpu {

// A pair that has passed the threshold. S is the scores' working precision.
template <class S>
struct Passed {
  RankKey<S> key;
  int32_t index;
};

// Each line is read in words of this many scores, the last of which may be short.
constexpr uint32_t kWordScores = 64;
constexpr uint32_t kScannedWords = 64;

struct Scan {
  const void* scores;  // of one image
  ScoreLines lines;
  double threshold;            // NaN for none
  uint32_t first_word, words;  // counted through all lines, and at most kScannedWords
};

// By DType. Each lists the Passed in the order of memory, and returns how many.
struct ScanKernels {
  int32_t (*of[4])(const Scan& scan, void* passed);
};

ROIOPS_KERNEL_TABLE(ScanKernels, kScanKernels, scan_kernels)

}  // namespace roiops::cpu
