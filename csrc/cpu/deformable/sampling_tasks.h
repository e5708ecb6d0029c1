// How the deformable ops are cut into tasks, and the vector kernels that do one task.
#pragma once

#include "common/deformable/deform_conv2d.h"
#include "common/deformable/ms_deform_attn.h"
#include "cpu/instruction_sets.h"
#include "cpu/memory.h"

namespace roiops::cpu {

// Part of the work on one head of one image.
struct SamplingTask {
  int image, head;
  int64_t first_query, end_query;
  int first_channel, end_channel;
  bool of_value, of_points;  // the gradients that it works out. Those of the points need all channels.
  int first_level = 0, end_level = 0;  // in attention
};

// What a thread keeps from one task to the next.
struct SamplingMemory {
  Scratch points, map, sums;
  const void* copied = nullptr;  // the head that `map` holds
};

constexpr int kTransposeBand = 64;  // the rows of the output in one task

struct SamplingKernels {
  void (*attention)(const Attention& p, const SamplingTask& task, SamplingMemory& memory);
  void (*convolution)(const Convolution& p, const SamplingTask& task, SamplingMemory& memory);
  // Writes the rows from `first` up to `end` of one matrix of the output.
  void (*transpose)(const Transposition& p, int64_t matrix, int first, int end);
};

}  // namespace roiops::cpu
