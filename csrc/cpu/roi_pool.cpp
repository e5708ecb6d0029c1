#include "common/roi_pool.h"

#include <algorithm>

#include "cpu/ops.h"
#include "cpu/pooling.h"

namespace roiops::cpu {
namespace {

// Writes the span of each bin and returns their total size.
int64_t cut(const PoolAxis& axis, Span* spans) {
  int64_t total = 0;
  for (int bin = 0; bin < axis.bins; ++bin) {
    spans[bin] = axis.cells(bin, bin + 1);
    total += spans[bin].size();
  }
  return total;
}

// Each channel has its own winner, so there is nothing to vectorise. Channels are the inner loop because
// neighbouring bins often share a winner, and back-to-back additions to one cell would wait for each other.
template <class W>
void scatter(const Pooling& p, const uint32_t* argmax, const Footprint& map, const int64_t* rois,
             int64_t count, Span channels) {
  const Level& level = p.levels[map.level];
  const int64_t bins = int64_t{p.bins_y} * p.bins_x, pitch = p.channels;
  const int64_t channel_stride = level.channel_stride, cell_stride = level.column_stride;
  const uint32_t first_cell = level.first_cell, cells = static_cast<uint32_t>(level.height) * level.width;
  W* planes = plane_of<W>(level, map.image, channels.begin);
  for (int64_t i = 0; i < count; ++i) {
    const W* grad = static_cast<const W*>(p.pooled) + (rois[i] * pitch + channels.begin) * bins;
    const int64_t next_roi = (rois[lesser(i + 1, count - 1)] - rois[i]) * bins * pitch;
    for (int64_t bin = 0; bin < bins; ++bin) {
      const uint32_t* winners = argmax + (rois[i] * bins + bin) * pitch + channels.begin;
      __builtin_prefetch(winners + next_roi);
      __builtin_prefetch(grad + next_roi + bin * channels.size());
      for (int c = 0; c < channels.size(); ++c) {
        const uint32_t cell = winners[c] - first_cell;
        if (cell < cells) planes[c * channel_stride + cell * cell_stride] += grad[c * bins + bin];
      }
    }
  }
}

}  // namespace

void roi_pool_forward(const Pooling& p, uint32_t* argmax, int threads) {
  const int64_t per_roi = p.bins_y + p.bins_x;
  std::vector<Span> bins(p.roi_count * per_roi);
  const auto footprints = footprints_of(p, [&](int64_t index, const auto& roi, Footprint& footprint) {
    const Level& level = p.levels[roi.level];
    Span *rows = &bins[index * per_roi], *columns = rows + p.bins_y;
    footprint.reads = cut(pool_axis(roi.box.y1, roi.box.y2, p.bins_y, level.height), rows) *
                      cut(pool_axis(roi.box.x1, roi.box.x2, p.bins_x, level.width), columns);
    footprint.window = {{rows[0].begin, rows[p.bins_y - 1].end},
                        {columns[0].begin, columns[p.bins_x - 1].end}};
  });
  fill_void_rows(p, footprints);
  const int64_t row = int64_t{p.channels} * p.bins_y * p.bins_x;
  for (int64_t index = 0; argmax && index < p.roi_count; ++index) {
    if (!footprints[index].finite) std::fill_n(argmax + index * row, row, kNoCell);
  }
  const Kernels& table = kernels();
  PoolingPlan(p, footprints, table.vector_bytes).forward(threads, [&](const PoolingTask& task) {
    table.roi_pool_forward(task, bins.data(), argmax);
  });
}

void roi_pool_backward(const Pooling& p, const uint32_t* argmax, int threads) {
  constexpr int kChannels = 16;  // one cache line of the argmax
  const auto footprints = footprints_of(p, [](int64_t, const auto&, Footprint&) {});
  const RoisByMap groups(footprints);
  const int64_t parts = ceil_div(p.channels, kChannels);
  const double work = static_cast<double>(p.roi_count) * p.channels * p.bins_y * p.bins_x;
  // One thread adds all of an image's RoIs for its channels, in order.
  parallel_workers(groups.maps() * parts, threads_for(work, threads), [&] {
    return [&](int64_t task) {
      const int64_t *start = &groups.starts[task / parts], *rois = &groups.rois[start[0]];
      const int first = static_cast<int>(task % parts) * kChannels;
      with_work_type(p.dtype, [&](auto zero) {
        scatter<decltype(zero)>(p, argmax, footprints[*rois], rois, start[1] - start[0],
                                {first, lesser(first + kChannels, p.channels)});
      });
    };
  });
}

}  // namespace roiops::cpu
