// What passes between the plan of a position-sensitive call and its vector kernels.
#pragma once

#include "common/pooling/ps_roi.h"
#include "cpu/memory.h"

namespace roiops::cpu {

struct PsCall {
  const Pooling& problem;
  bool aligns;  // ps_roi_align, not ps_roi_pool
  int ratio;
  bool backward;
};

// The weights of some RoIs' bins, along each axis.
struct PsTables {
  const int64_t* rois;
  int64_t roi_count;
  Scratch runs, taps;
};

// Some bins of some output channels, for a range of the tables' RoIs that all read one image.
struct PsTask {
  int image;
  int64_t first_roi, end_roi;
  Span bins, channels;
};

struct PsKernels {
  void (*describe)(const PsCall& call, PsTables& tables);
  void (*pool)(const PsCall& call, const PsTables& tables, const PsTask& task);
  // Writes the whole gradient of the task's channels of the map, so it needs all RoIs of the image.
  void (*add_gradient)(const PsCall& call, const PsTables& tables, const PsTask& task, Scratch& sums);
};

// Runs either pass on float32 or float64 with no tables, for calls with too few channels to repay them.
void ps_roi_directly(const PsCall& call, int threads);

}  // namespace roiops::cpu
