// Plans a pooling call: which RoIs share a copy of the map, and which thread takes which channels.
//
// Vector lanes run along channels where that is faster. A window of the map is copied once into a channel
// block, a channel-last buffer that holds four vectors of channels for each cell. Every RoI is pooled from
// it, and the results are transposed back in registers. For each image the plan picks the cheapest of three
// ways: one channel block for all RoIs, one for each RoI, or reading the map in place (by vectors if it is
// channel-last, and otherwise by planes). A call with one channel, or only a few values for each RoI, skips
// the plan.
//
// In the backward pass a thread owns some channels of a band of rows. It adds the RoIs in order, in about 4
// MB of the working precision, and writes every cell in the gradient's own dtype. So there is no separate
// fill and no float32 copy of the gradient.
#include "cpu/pooling/pooling.h"

#include <cstdio>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/note_path.h"
#include "cpu/parallel.h"

namespace roiops::cpu {
namespace {

// These are rough costs, in cycles, of moving one vector between a map and a channel block.
constexpr double kCopyCost = 5, kTransposeCost = 12;
constexpr double kCyclesPerNanosecond = 3;
constexpr int64_t kMaxChannelBlockBytes = 64 << 20, kBandBytes = 4 << 20;

Span hull(Span a, Span b) { return {lesser(a.begin, b.begin), greater(a.end, b.end)}; }

Window hull(Window a, Window b) {
  return a.empty() ? b : b.empty() ? a : Window{hull(a.y, b.y), hull(a.x, b.x)};
}

[[noreturn]] void refuse_image_index(int64_t roi, double image, int images) {
  char got[32];
  snprintf(got, sizeof got, "%.7g", image);
  const std::string what = "boxes[" + std::to_string(roi) + "] has image index " + got;
  if (image != floor(image)) throw std::invalid_argument(what + ", which must be a whole number");
  throw std::out_of_range(what + ", which must be from 0 to " + std::to_string(images - 1) +
                          " for a batch of " + std::to_string(images));
}

// Going forward, a band is a whole map. Going backward it is a few rows of one, so that its sums take little
// memory, and it is one tile, so that no two threads add to a cell.
class Plan {
 public:
  Plan(const PoolingCall& call, const PoolingKernels& op, int vector_bytes)
      : call_(call),
        p_(call.problem),
        op_(op),
        lanes_(vector_bytes / (p_.dtype == DType::kFloat64 ? 8 : 4)),
        vectors_(ceil_div(p_.channels, lanes_)),
        cell_bytes_(vector_bytes *
                    (fills_deep_channel_block(p_.channels, lanes_) ? kChannelBlockVectors : 1)),
        footprints_(p_.roi_count) {
    op.describe(call, footprints_.data(), records_);
    int band_rows[kMaxLevels], bands[kMaxLevels];
    size_t first_band[kMaxLevels + 1] = {};
    for (int level = 0; level < p_.level_count; ++level) {
      const int64_t height = greater(p_.levels[level].height, 1), width = greater(p_.levels[level].width, 1);
      const int64_t most_rows =
          call.backward ? greater<int64_t>(kBandBytes / cell_bytes_ / width, 1) : height;
      band_rows[level] = ceil_div(height, ceil_div(height, most_rows));
      bands[level] = ceil_div<int64_t>(height, band_rows[level]);
      first_band[level + 1] = first_band[level] + size_t{1} * p_.images * bands[level];
    }
    const auto for_each_member = [&](auto body) {
      for (const Footprint& roi : footprints_) {
        if (roi.level < 0 || (call.backward && roi.window.empty())) continue;
        const size_t first = first_band[roi.level] + size_t{1} * roi.image * bands[roi.level];
        const int rows = band_rows[roi.level];
        const Span reached = bands[roi.level] == 1
                                 ? Span{0, 1}
                                 : Span{roi.window.y.begin / rows, ceil_div(roi.window.y.end, rows)};
        for (int band = reached.begin; band < reached.end; ++band) body(first + band, roi);
      }
    };
    // A counting sort, which keeps each band's RoIs in order.
    std::vector<int64_t> starts(first_band[p_.level_count] + 2);
    for_each_member([&](size_t band, const Footprint&) { ++starts[band + 2]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    members_.resize(starts.back());
    for_each_member([&](size_t band, const Footprint& roi) { members_[starts[band + 1]++] = &roi; });

    const int64_t* start = starts.data();
    for (int level = 0; level < p_.level_count; ++level) {
      for (int image = 0; image < p_.images; ++image) {
        for (int band = 0, rows = band_rows[level]; band < bands[level]; ++band, ++start) {
          const Span span{band * rows, lesser((band + 1) * rows, p_.levels[level].height)};
          const Tile tile{level, image, span, {}, true, members_.data() + start[0], start[1] - start[0]};
          call.backward ? add_backward(tile) : add_forward(tile);
        }
      }
    }
  }

  void run(int threads) const {
    threads = threads_for(work_ / kCyclesPerNanosecond, threads);
    if (op_.complete) complete_records(threads);
    const int depth = lanes_ * kChannelBlockVectors;
    const int64_t channel_blocks = ceil_div(p_.channels, depth), tiles = tiles_.size();
    // If there are fewer channel blocks than threads, the threads split a tile's RoIs and each copies the
    // window.
    const int64_t parts =
        call_.backward ? 1 : ceil_div<int64_t>(threads, greater<int64_t>(channel_blocks * tiles, 1));
    parallel_workers(tiles * channel_blocks * parts, threads, [&] {
      return [&, workspace = Workspace{}](int64_t task) mutable {
        Tile tile = tiles_[task / parts / channel_blocks];
        const int64_t part = task % parts, first = tile.roi_count * part / parts;
        tile.rois += first;
        tile.roi_count = tile.roi_count * (part + 1) / parts - first;
        const int channel = task / parts % channel_blocks * depth;
        if (tile.roi_count > 0 || call_.backward)
          op_.run_task(
              {call_, records_.data(), tile, {channel, lesser(channel + depth, p_.channels)}, workspace});
      };
    });
  }

 private:
  void complete_records(int threads) const {
    constexpr int64_t kAtOnce = 8;
    parallel_workers(ceil_div(p_.roi_count, kAtOnce), threads, [&] {
      return [&, memory = Scratch{}](int64_t task) mutable {
        for (int64_t i = task * kAtOnce; i < lesser((task + 1) * kAtOnce, p_.roi_count); ++i) {
          if (footprints_[i].level >= 0) op_.complete(call_, records_.data() + footprints_[i].record, memory);
        }
      };
    });
  }

  // Rows are transposed a vector at a time, so a window is made one vector wide where the map allows.
  Window widened(Window window, const Level& level) const {
    if (window.empty()) return {};
    if (level.channel_stride == 1) return window;
    window.x.end = lesser(greater(window.x.end, window.x.begin + lanes_), level.width);
    window.x.begin = greater(lesser(window.x.begin, window.x.end - lanes_), 0);
    return window;
  }

  double copy_cost(Window window, const Level& level) const {
    if (window.cells() * cell_bytes_ > kMaxChannelBlockBytes) return INFINITY;
    return window.cells() * (level.channel_stride == 1 ? kCopyCost : kTransposeCost) * vectors_;
  }

  // A channel-last map is read in place by vectors, which mostly miss the nearest cache, and added to by
  // planes.
  double in_place_cost(const Footprint& roi, const Level& level) const {
    if (level.channel_stride != 1 || p_.channels < lanes_) return roi.plane_cost * p_.channels;
    if (call_.backward) return 3.0 * roi.plane_cost * p_.channels;
    return 2.0 * roi.vector_cost * (p_.channels / lanes_) + roi.plane_cost * (p_.channels % lanes_);
  }

  // The RoIs of one image share one channel block, or each is pooled alone, whichever costs less.
  void add_forward(Tile all) {
    if (all.roi_count == 0) return;
    const Level& level = p_.levels[all.level];
    const auto with_own_block = [&](const Footprint& roi) {
      return copy_cost(widened(roi.window, level), level) + roi.vector_cost * vectors_;
    };
    double alone = 0, together = 0;
    for (int64_t i = 0; i < all.roi_count; ++i) {
      const Footprint& roi = *all.rois[i];
      alone += lesser(in_place_cost(roi, level), with_own_block(roi));
      together += roi.vector_cost * vectors_;
      all.window = hull(all.window, roi.window);
    }
    all.window = widened(all.window, level);
    all.in_place = false;
    together += copy_cost(all.window, level);
    work_ += lesser(together, alone);
    if (together <= alone) {
      note_path("forward_shared_channel_block");
      return tiles_.push_back(all);
    }
    for (int64_t i = 0; i < all.roi_count; ++i) {
      const Footprint& roi = *all.rois[i];
      const bool in_place = in_place_cost(roi, level) < with_own_block(roi);
      note_path(in_place ? "forward_in_place" : "forward_own_channel_block");
      if (in_place && i % 16 > 0 && tiles_.back().in_place) {
        ++tiles_.back().roi_count;
      } else {
        tiles_.push_back(
            {all.level, all.image, all.rows, widened(roi.window, level), in_place, all.rois + i, 1});
      }
    }
  }

  void add_backward(Tile tile) {
    const Level& level = p_.levels[tile.level];
    const Window band{tile.rows, {0, level.width}};
    double in_place = 0, in_block = 0;
    for (int64_t i = 0; i < tile.roi_count; ++i) {
      in_place += in_place_cost(*tile.rois[i], level);
      in_block += tile.rois[i]->vector_cost * vectors_;
      tile.window = hull(tile.window, tile.rois[i]->window);
    }
    tile.window = widened(tile.window.within(band), level);
    if (4 * tile.window.cells() > 3 * band.cells()) tile.window = band;  // which then needs no zeros first
    in_block += copy_cost(tile.window, level);
    tile.in_place = in_place < in_block;
    if (tile.roi_count > 0) note_path(tile.in_place ? "backward_in_place" : "backward_channel_block");
    if (tile.rows.begin > 0) note_path("backward_in_bands");
    work_ += lesser(in_place, in_block) + band.cells() * kCopyCost * p_.channels / lanes_;
    tiles_.push_back(tile);
  }

  const PoolingCall& call_;
  const Pooling& p_;
  const PoolingKernels& op_;
  int lanes_, vectors_;
  int64_t cell_bytes_;
  std::vector<Footprint> footprints_;
  Scratch records_;
  std::vector<const Footprint*> members_;  // of each band in turn
  std::vector<Tile> tiles_;
  double work_ = 0;
};

}  // namespace

void check_image_indices(const Pooling& p) {
  with_work_type(p.dtype, [&](auto zero) {
    using W = decltype(zero);
    for (int64_t index = 0; index < p.roi_count; ++index) {
      const W image = static_cast<const W*>(p.rois)[p.roi_columns * index];
      RoiPlace place;
      place.locate(p, image, zero);
      if (!place.has_image) refuse_image_index(index, image, p.images);
    }
  });
}

Pooling with_plain_strides(Pooling p, int64_t channels) {
  for (int index = 0; index < p.level_count; ++index) {
    Level& level = p.levels[index];
    const int64_t cells = int64_t{level.height} * level.width;
    const bool channel_last = level.channel_stride == 1 && channels > 1;
    level.image_stride = cells * channels;
    level.channel_stride = channel_last ? 1 : cells;
    level.column_stride = channel_last ? channels : 1;
    level.row_stride = level.width * level.column_stride;
  }
  return p;
}

void clear_levels(const Pooling& p, int element_bytes, int threads) {
  for (int level = 0; level < p.level_count; ++level) {
    char* data = static_cast<char*>(p.levels[level].data);
    parallel_ranges(p.images * p.levels[level].image_stride * element_bytes, 0.05, threads,
                    [&](int64_t begin, int64_t end) {
                      if (end > begin) memset(data + begin, 0, end - begin);
                    });
  }
}

void pool_forward(const Pooling& p, const PoolingKernels& op, const void* options, bool planned,
                  int threads) {
  check_image_indices(p);
  const PoolingCall call{p, options, false};
  if (planned) return Plan(call, op, instruction_set().vector_bytes).run(threads);
  note_path("forward_unplanned");
  parallel_ranges(p.roi_count, 40 + 10.0 * p.channels * p.bins_y * p.bins_x, threads,
                  [&](int64_t begin, int64_t end) {
                    Workspace workspace;
                    op.run_unplanned(call, begin, end, workspace);
                  });
}

void pool_backward(const Pooling& given, const PoolingKernels& op, const void* options, bool planned,
                   int threads) {
  check_image_indices(given);
  const Pooling p = with_plain_strides(given, given.channels);

  const int bytes = p.dtype == DType::kFloat64 ? 8 : p.dtype == DType::kFloat32 ? 4 : 2;
  const PoolingCall call{p, options, true};
  if (planned || bytes == 2) return Plan(call, op, instruction_set().vector_bytes).run(threads);
  note_path("backward_unplanned");
  clear_levels(p, bytes, threads);
  Workspace workspace;
  op.run_unplanned(call, 0, p.roi_count, workspace);
}

}  // namespace roiops::cpu
