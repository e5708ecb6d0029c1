#include "common/roi_align.h"

#include "cpu/ops.h"
#include "cpu/pooling.h"

namespace roiops::cpu {
namespace {

// Each bin's cells and weights, worked out once for all channels. Samples that share a cell share a tap,
// which at two samples a side leaves about 9 reads of the 16.
template <class W>
class TapTable {
 public:
  TapTable(const Pooling& p, Sampling sampling) : ends_{0} {
    const int64_t per_roi = p.bins_y + p.bins_x;
    ends_.reserve(p.roi_count * per_roi + 1);
    taps_.reserve(p.roi_count * per_roi * 3);
    footprints = footprints_of<W>(p, [&](int64_t index, const Roi<W>& roi, Footprint& footprint) {
      ends_.resize(index * per_roi + 1, taps_.size());  // RoIs that are not finite have no taps
      const AlignAxes<W> axes = align_axes(p, roi, sampling);
      footprint.reads = add(axes.y, p.bins_y, footprint.window.y);
      footprint.reads *= add(axes.x, p.bins_x, footprint.window.x);
    });
  }

  Taps view() const { return {taps_.data(), ends_.data()}; }

  std::vector<Footprint> footprints;

 private:
  // Returns the number of taps, and sets `cells` to their range.
  int64_t add(const AlignAxis<W>& axis, int bins, Span& cells) {
    const size_t before = taps_.size();
    cells = {axis.size, 0};
    const auto add_tap = [&](int cell, W weight) {
      if (weight == 0) return;
      cells = {lesser(cells.begin, cell), greater(cells.end, cell + 1)};
      // Samples come in order, so an earlier tap on this cell is among the last few.
      for (int64_t i = taps_.size() - 1; i >= greater<int64_t>(ends_.back(), taps_.size() - 3); --i) {
        if (taps_[i].cell == cell) return void(taps_[i].weight += weight);
      }
      taps_.push_back({cell, weight});
    };
    for (int bin = 0; bin < bins; ++bin) {
      const Span near = axis.samples_near(bin, {0, axis.size});
      for (int index = near.begin; index < near.end; ++index) {
        const Sample<W> sample = axis.sample(bin, index);
        add_tap(sample.low, sample.low_weight);
        add_tap(sample.high, sample.high_weight);
      }
      ends_.push_back(taps_.size());
    }
    return taps_.size() - before;
  }

  std::vector<Tap<W>> taps_;
  std::vector<int64_t> ends_;
};

}  // namespace

void roi_align_forward(const Pooling& p, Sampling sampling, int threads) {
  with_work_type(p.dtype, [&](auto zero) {
    const TapTable<decltype(zero)> taps(p, sampling);
    fill_void_rows(p, taps.footprints);
    const Kernels& table = kernels();
    PoolingPlan(p, taps.footprints, table.vector_bytes).forward(threads, [&](const PoolingTask& task) {
      table.roi_align_forward(task, taps.view());
    });
  });
}

void roi_align_backward(const Pooling& p, Sampling sampling, int threads) {
  with_work_type(p.dtype, [&](auto zero) {
    const TapTable<decltype(zero)> taps(p, sampling);
    const Kernels& table = kernels();
    PoolingPlan(p, taps.footprints, table.vector_bytes).backward(threads, [&](const PoolingTask& task) {
      table.roi_align_backward(task, taps.view());
    });
  });
}

}  // namespace roiops::cpu
