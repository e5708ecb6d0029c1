// Every size at which a launcher changes from one kernel to another. They come from simulated timings
// (docs/simulated.md). The sides of tiles and blocks belong to a kernel's design, and stay in its file.
//
// "Bins per cell" is the number of bins in all RoIs over the number of cells in all maps. An SM is one of the
// GPU's multiprocessors.
#pragma once

#include <stdint.h>

namespace roiops::cuda::tuning {

// Pooling, forward.

// The patch kernel shares each tap among channels and bins, so it needs at least this many of each.
constexpr int kPatchMinChannels = 12, kPatchMinBins = 9;
// An output with no more than this many values for each SM is one wave of threads, and a thread takes each.
constexpr int64_t kPatchMinValuesPerSm = 1024;
// From this many bins per cell, it is faster to transpose a map to channel-last first.
constexpr double kTransposeMinBinsPerCell = 2;
// The map is transposed only if its channels fill this fraction of a channel block.
constexpr double kTransposeMinBlockFill = 0.5;

// Pooling, backward. A call that must be deterministic never uses atomics, whatever these say.

// A call uses tiles in place of atomics if it reaches `channels`, `bins` and `bins_per_cell`.
struct TileMinimums {
  int channels, bins;
  double bins_per_cell;
  int channels_16_bit;  // see kSparse16BitBinsPerCell
};

// Atomics on a 16-bit gradient need float32 sums and a pass to round them. Below this many bins per cell
// that cost dominates, so such a call uses tiles as soon as it has `channels_16_bit` channels.
constexpr double kSparse16BitBinsPerCell = 1;

// A tile of roi_align has a lane for each channel, and an empty tile is written more slowly than a fill.
constexpr TileMinimums kRoiAlignTiles{16, 4, 0.01, 4};
// The weights of roi_align_rotated take as long for one channel as for a whole channel block.
constexpr TileMinimums kRoiAlignRotatedTiles{8, 4, 0.01, 4};
// A bin of roi_pool costs only one atomic, so its tiles must be busier than those of roi_align.
constexpr TileMinimums kRoiPoolTiles{32, 16, 0.02, 8};
// They must be busier still where the gradient fits in the L2 cache, which makes atomics cheap.
constexpr TileMinimums kRoiPoolTilesInL2{kRoiPoolTiles.channels, kRoiPoolTiles.bins, 0.3,
                                         kRoiPoolTiles.channels_16_bit};

// Position-sensitive tiles are faster than atomics only on a 16-bit gradient, with at least this many output
// channels, or on a contiguous one with at most this many RoIs.
constexpr int kPsTileMinChannels = 8, kPsTileMaxRois = 32;

// A tile with no more than this many RoI-tile pairs is never split, since storing and adding up its parts
// would cost more than it saves. This is for RoIAlign, upright or rotated.
constexpr int kRoiAlignMinPairs = 32;
// Other pairs are cheaper. A position-sensitive block takes only one bin, and a block of roi_pool adds eight
// pairs at once unless it must keep their order.
constexpr int kPsMinPairs = 256, kRoiPoolMinPairs = 512, kOrderedRoiPoolMinPairs = 128;
// Those are divided by this where the tiles alone have fewer blocks than kSplitBlocksPerSm.
constexpr int kFinerSplitOfFewTiles = 2;
// A call splits tiles only if it has enough patches for one tile to have more than this many parts.
constexpr int kSplitMinGain = 4;
// Up to this many RoIs each tile can test them all, so a call that splits no tile needs no plan.
constexpr int kMaxRoisWithoutPlan = 128;
// Below this many bins per cell it gets one all the same, which lets the many empty tiles be filled quickly.
constexpr double kSparseBinsPerCell = 0.3;
// The parts of split tiles have at most this many blocks for each SM, each with up to 32 KB of float32 sums.
constexpr int kSplitBlocksPerSm = 8;
// A call with few RoIs gets only as much of that scratch as it could use if each patch reached this many
// tiles.
constexpr int kTilesPerPatch = 4;

// Box IoU.

// With this many blocks for each SM, none of them idles for long.
constexpr int kIouBlocksPerSm = 8;
// A thread takes each pair if one set has at most this many boxes, since a tile would have little to share.
constexpr int kIouPairwiseMaxSide = 2;
// It also does so if an image has at most this many pairs.
constexpr int kIouPairwiseMaxPairs = 128;
// It also does so if the whole call then takes at most this many blocks for each SM.
constexpr int kIouPairwiseMaxBlocksPerSm = 2;
// One block sums a row of the gradient that has up to this many stages of 256 columns. They take less time
// than the allocation and the second launch that splitting the row needs.
constexpr int kIouUnsplitMaxStages = 4;

// NMS.

// The radix select of propose takes four launches, so it runs only if a level has more anchors than this.
constexpr unsigned kRadixSelectMinAnchors = 2048;
// That level must also have more than this many times `pre_nms` anchors, so that most are left out.
constexpr unsigned kRadixSelectMinRatio = 2;
// Soft-NMS stays in one block if it takes at most this many steps, each of which reads a box for each thread.
constexpr int kSoftNmsOneBlockMaxSteps = 32;
// Finding the connected components compares all pairs. That is worthwhile only if the outputs times the SMs
// exceed this many times the boxes that a thread of the one block would hold.
constexpr int kSoftNmsComponentCost = 24;

// Deformable attention and convolution.

// The sampling kernels give a block less work until there are this many blocks for each SM.
constexpr int kSamplingBlocksPerSm = 8;
// The kernel that sums the maps' gradient for each cell does the same until there are this many.
constexpr int kCellBlocksPerSm = 4;
// In the maps' gradient a group of lanes sums a cell with up to the first number of points, a warp up to the
// second, and else a block.
constexpr unsigned kGroupMaxCellPoints = 32, kWarpMaxCellPoints = 256;
// A block of those takes so few cells that it reads, on average, at most this much of the output's gradient.
constexpr int kCellBlockMaxBytes = 256 << 10;
// A deterministic call divides each bin into at most this many slices, which one thread then goes through.
constexpr unsigned kBinMaxSlices = 256;

}  // namespace roiops::cuda::tuning
