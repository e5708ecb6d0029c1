// What passes between the plan of a pooling call and the vector kernels of its op.
#pragma once

#include "common/pooling/pooling.h"
#include "cpu/memory.h"

namespace roiops::cpu {

// A channel block is a channel-last copy of part of a map, with this many vectors of channels in each cell.
constexpr int kChannelBlockVectors = 4;

// Channels that would fill no more than half of such a block go through blocks one vector deep.
ROIOPS_INLINE bool fills_deep_channel_block(int channels, int lanes) {
  return channels > lanes * kChannelBlockVectors / 2;
}

struct PoolingCall {
  const Pooling& problem;
  const void* options;  // the op's own
  bool backward;
};

// What one RoI reads in each channel.
struct Footprint {
  int64_t roi;
  int level, image;  // the level is -1 if the RoI is not finite
  Window window;
  size_t record;                  // where the op put the RoI's bins in the call's records
  float vector_cost, plane_cost;  // rough cycles for a vector of channels, and for one channel alone
};

// RoIs that read one window of one image.
struct Tile {
  int level, image;
  Span rows;  // going backward, the band of the gradient that the tile writes
  Window window;
  bool in_place;  // too few reads to repay a channel block
  const Footprint* const* rois;
  int64_t roi_count;
};

// One thread's memory.
struct Workspace {
  Scratch channel_block, bins, line;
};

struct PoolingTask {
  const PoolingCall& call;
  const char* records;
  Tile tile;
  Span channels;  // at most one deep channel block
  Workspace& workspace;
};

struct PoolingKernels {
  // Fills in each RoI's footprint and record. Going forward, it also writes the rows of those not finite.
  void (*describe)(const PoolingCall& call, Footprint* footprints, Scratch& records);
  // If not null, it does the costly part of a planned call's record, which threads can share out.
  void (*complete)(const PoolingCall& call, char* record, Scratch& memory);
  void (*run_task)(const PoolingTask& task);
  // Serves a range of RoIs in place and with no plan. Going backward it adds to float32 or float64 levels.
  void (*run_unplanned)(const PoolingCall& call, int64_t begin, int64_t end, Workspace& workspace);
};

}  // namespace roiops::cpu
