#include "cpu/pooling.h"

#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <string>

namespace roiops::cpu {
namespace {

// Costs against one vector read from a slab.
constexpr double kCopyCost = 16;    // one vector into the slab
constexpr double kInPlaceCost = 2;  // one scalar read from the map
constexpr int64_t kMaxSlabBytes = 64 << 20;

Span hull(Span a, Span b) { return {lesser(a.begin, b.begin), greater(a.end, b.end)}; }

}  // namespace

void refuse_image_index(int64_t roi, double image, int images) {
  char got[32];
  snprintf(got, sizeof got, "%.7g", image);
  const std::string what = "boxes[" + std::to_string(roi) + "] has image index " + got;
  if (image != floor(image)) throw std::invalid_argument(what + ", which must be a whole number");
  throw std::out_of_range(what + ", which must be from 0 to " + std::to_string(images - 1) +
                          " for a batch of " + std::to_string(images));
}

void fill_void_rows(const Pooling& p, const std::vector<Footprint>& footprints) {
  const int64_t row = int64_t{p.channels} * p.bins_y * p.bins_x;
  with_element_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    for (int64_t index = 0; index < p.roi_count; ++index) {
      if (!footprints[index].finite)
        std::fill_n(static_cast<T*>(p.pooled) + index * row, row, narrow<T>(NAN));
    }
  });
}

PoolingPlan::PoolingPlan(const Pooling& p, const std::vector<Footprint>& footprints, int vector_bytes)
    : p_(p),
      lanes_(vector_bytes / (p.dtype == DType::kFloat64 ? 8 : 4)),
      slab_channels_(lanes_ * kSlabVectors),
      cell_bytes_(vector_bytes * (fills_deep_slab(p.channels, lanes_) ? kSlabVectors : 1)) {
  for (int64_t index = 0; index < p.roi_count; ++index) {
    if (footprints[index].finite) order_.push_back(index);
  }
  const auto before = [&](int64_t a, int64_t b) {
    return std::pair(footprints[a].level, footprints[a].image) <
           std::pair(footprints[b].level, footprints[b].image);
  };
  if (!std::is_sorted(order_.begin(), order_.end(), before))
    std::stable_sort(order_.begin(), order_.end(), before);
  for (auto first = order_.begin(); first != order_.end();) {
    const auto last = std::upper_bound(first, order_.end(), *first, before);
    first_tiles_.push_back(tiles_.size());
    add_tiles(footprints, &*first, last - first);
    first = last;
  }
  first_tiles_.push_back(tiles_.size());
  for (const Tile& tile : tiles_) {
    if (!tile.in_place)
      slab_bytes_ = greater<size_t>(slab_bytes_, (tile.window.cells() + lanes_) * cell_bytes_);
  }
}

// Rows are transposed a vector at a time, so a window is made one vector wide where the map allows.
Window PoolingPlan::widened(Window window, int level) const {
  if (window.empty()) return {};
  window.x.end = lesser(greater(window.x.end, window.x.begin + lanes_), p_.levels[level].width);
  window.x.begin = greater(lesser(window.x.begin, window.x.end - lanes_), 0);
  return window;
}

// The RoIs of one image share one slab, or each is served alone, whichever costs less.
void PoolingPlan::add_tiles(const std::vector<Footprint>& footprints, const int64_t* rois, int64_t count) {
  const int level = footprints[*rois].level, image = footprints[*rois].image;
  const double vectors = ceil_div(p_.channels, lanes_), bins = static_cast<double>(p_.bins_y) * p_.bins_x;
  const auto slab_cost = [&](Window window, double reads) {
    return window.cells() > kMaxSlabBytes / cell_bytes_ ? INFINITY
                                                        : (window.cells() * kCopyCost + reads) * vectors;
  };
  const size_t first_tile = tiles_.size();
  Window all{};
  double all_reads = 0, cost_alone = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Window window = widened(footprints[rois[i]].window, level);
    const double reads = footprints[rois[i]].reads + bins;
    const double in_place = reads * p_.channels * kInPlaceCost, copied = slab_cost(window, reads);
    tiles_.push_back({level, image, window, in_place < copied, i == 0, rois + i, 1});
    cost_alone += lesser(in_place, copied);
    all_reads += reads;
    if (!window.empty()) all = all.empty() ? window : Window{hull(all.y, window.y), hull(all.x, window.x)};
  }
  const double cost_together = slab_cost(all, all_reads);
  if (cost_together < cost_alone) {
    tiles_.resize(first_tile);
    tiles_.push_back({level, image, all, false, true, rois, count});
  }
  work_ += lesser(cost_together, cost_alone) / 2;
}

}  // namespace roiops::cpu
