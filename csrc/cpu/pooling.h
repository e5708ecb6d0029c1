// Plans a pooling call: which RoIs share a slab, and which thread takes which channels.
#pragma once

#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace roiops::cpu {

// What one RoI reads in each channel.
struct Footprint {
  bool finite;
  int level, image;
  Window window;
  int64_t reads;
};

[[noreturn]] void refuse_image_index(int64_t roi, double image, int images);

// Checks each RoI's image index, and lets describe(index, roi, footprint) fill in the window and the reads
// of those that are finite.
template <class W, class Describe>
std::vector<Footprint> footprints_of(const Pooling& p, Describe describe) {
  std::vector<Footprint> footprints(p.roi_count);
  for (int64_t index = 0; index < p.roi_count; ++index) {
    const Roi<W> roi = read_roi<W>(p, index);
    if (!roi.has_image) refuse_image_index(index, static_cast<const W*>(p.rois)[5 * index], p.images);
    footprints[index] = {roi.finite, roi.level, roi.image, {}, 0};
    if (roi.finite) describe(index, roi, footprints[index]);
  }
  return footprints;
}

// Gives the RoIs that are not finite a row of NaN.
void fill_void_rows(const Pooling& p, const std::vector<Footprint>& footprints);

// The tiles depend on the input alone, never on the thread count, and keep each image's RoIs in order.
class PoolingPlan {
 public:
  PoolingPlan(const Pooling& p, const std::vector<Footprint>& footprints, int vector_bytes);
  PoolingPlan(const PoolingPlan&) = delete;

  // Runs `kernel` on every tile and slab of channels, in any order.
  template <class Kernel>
  void forward(int threads, Kernel kernel) const {
    threads = threads_for(work_, threads);
    const int64_t slabs = ceil_div(p_.channels, slab_channels_), tiles = tiles_.size();
    // With too few slabs to go round, threads split a tile's RoIs and each copies the window.
    const int64_t parts = ceil_div<int64_t>(threads, greater<int64_t>(slabs * tiles, 1));
    parallel_workers(tiles * slabs * parts, threads, [&] {
      return [&, slab = Scratch(slab_bytes_)](int64_t task) {
        Tile tile = tiles_[task / parts / slabs];
        const int64_t part = task % parts, first = tile.roi_count * part / parts;
        tile.rois += first;
        tile.roi_count = tile.roi_count * (part + 1) / parts - first;
        if (tile.roi_count > 0) kernel(PoolingTask{p_, tile, channels_of(task / parts % slabs), slab.data()});
      };
    });
  }

  // One thread runs all tiles of an image for its channels, in order: sums need no atomics and repeat
  // exactly.
  template <class Kernel>
  void backward(int threads, Kernel kernel) const {
    const int64_t slabs = ceil_div(p_.channels, slab_channels_), maps = first_tiles_.size() - 1;
    parallel_workers(maps * slabs, threads_for(work_, threads), [&] {
      return [&, slab = Scratch(slab_bytes_)](int64_t task) {
        for (size_t tile = first_tiles_[task / slabs]; tile < first_tiles_[task / slabs + 1]; ++tile) {
          kernel(PoolingTask{p_, tiles_[tile], channels_of(task % slabs), slab.data()});
        }
      };
    });
  }

 private:
  void add_tiles(const std::vector<Footprint>& footprints, const int64_t* rois, int64_t count);
  Window widened(Window window, int level) const;

  Span channels_of(int64_t slab) const {
    const int first = static_cast<int>(slab) * slab_channels_;
    return {first, lesser(first + slab_channels_, p_.channels)};
  }

  const Pooling& p_;
  int lanes_, slab_channels_;
  int64_t cell_bytes_;
  std::vector<int64_t> order_;  // the finite RoIs by level and image
  std::vector<Tile> tiles_;
  std::vector<size_t> first_tiles_;  // where each level and image starts in `tiles_`, then the end
  size_t slab_bytes_ = 0;
  double work_ = 0;
};

}  // namespace roiops::cpu
