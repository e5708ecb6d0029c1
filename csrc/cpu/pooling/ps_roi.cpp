// Plans a position-sensitive call. No two bins read the same channel, so a channel block would serve too few
// reads to repay its copy. The map is read in place, one bin at a time for all RoIs, while that bin's planes
// are in cache. The weights come from tables along each axis. Threads split the RoIs going forward, and the
// map's channels going backward. A call with one or two output channels may skip the tables
// (ps_roi_direct.cpp).
#include <numeric>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/pooling/pooling.h"
#include "cpu/pooling/ps_roi_tasks.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(PsKernels, kPsRoi, ps_roi_kernels)

namespace {

constexpr double kNanosecondsPerValue = 3;
constexpr int kRoisAtOnce = 512, kChannelsAtOnce = 32;
constexpr int64_t kMostSums = 1 << 20;  // for a task of a 16-bit gradient, unless one plane has more

// The RoIs of each image in turn, in their order.
struct ByImage {
  std::vector<int64_t> rois, starts;

  explicit ByImage(const Pooling& p) : rois(p.roi_count), starts(p.images + 2) {
    check_image_indices(p);
    with_work_type(p.dtype, [&](auto zero) {
      const auto image = [&](int64_t roi) {
        return int(static_cast<const decltype(zero)*>(p.rois)[5 * roi]);
      };
      for (int64_t roi = 0; roi < p.roi_count; ++roi) ++starts[image(roi) + 2];
      std::partial_sum(starts.begin(), starts.end(), starts.begin());
      for (int64_t roi = 0; roi < p.roi_count; ++roi) rois[starts[image(roi) + 1]++] = roi;
    });
  }
};

// In a channel-last map the bins of a channel share cache lines, so few channels fill the cache.
int channels_at_once(const Pooling& p) {
  return p.levels[0].column_stride == 1 || p.bins_y * p.bins_x < 4 ? kChannelsAtOnce : 4;
}

bool is_16_bit(const Pooling& p) { return p.dtype == DType::kFloat16 || p.dtype == DType::kBFloat16; }

// Channels share the tables, and so do bins if they have several samples.
bool repays_tables(const PsCall& call) {
  const Pooling& p = call.problem;
  if (is_16_bit(p) || p.channels > 2) return true;
  return call.ratio > 1 ? ps_channels(p) * call.ratio > 12 : p.channels > 1 && ps_channels(p) > 8;
}

// Neighbouring bins share the output's cache lines, so threads split the RoIs.
void forward(const PsCall& call, int threads) {
  if (!repays_tables(call)) return ps_roi_directly(call, threads);
  const Pooling& p = call.problem;
  const PsKernels& kernels = ps_roi_kernels();
  const ByImage order(p);
  threads = threads_for(kNanosecondsPerValue * p.roi_count * ps_channels(p), threads);
  const int64_t pieces = lesser(p.roi_count, threads * ceil_div<int64_t>(p.roi_count, threads * kRoisAtOnce));
  const int step = channels_at_once(p);
  parallel_workers(pieces, threads, [&] {
    return [&, tables = PsTables{}, image = 0](int64_t piece) mutable {
      const int64_t begin = p.roi_count * piece / pieces, end = p.roi_count * (piece + 1) / pieces;
      tables.rois = order.rois.data() + begin, tables.roi_count = end - begin;
      kernels.describe(call, tables);
      for (int64_t first = begin, last; first < end; first = last) {
        while (order.starts[image + 1] <= first) ++image;  // a worker's pieces come in rising order
        last = lesser(order.starts[image + 1], end);
        for (int channel = 0; channel < p.channels; channel += step) {
          const Span channels{channel, lesser(channel + step, p.channels)};
          kernels.pool(call, tables,
                       {image, first - begin, last - begin, {0, p.bins_y * p.bins_x}, channels});
        }
      }
    };
  });
}

// Threads split the map's channels, and each cell sums its RoIs in order.
void backward(const PsCall& call, int threads) {
  if (!repays_tables(call)) return ps_roi_directly(call, threads);
  const Pooling& p = call.problem;
  const Level& map = p.levels[0];
  const PsKernels& kernels = ps_roi_kernels();
  const ByImage order(p);
  PsTables tables{order.rois.data(), p.roi_count, {}, {}};
  kernels.describe(call, tables);

  const int bins = p.bins_y * p.bins_x;
  const int planes = is_16_bit(p) ? greater<int64_t>(kMostSums / map.height / map.width, 1) : INT32_MAX;
  const int bin_step = map.column_stride == 1 ? 1 : lesser(bins, planes);
  const int channel_step = lesser(channels_at_once(p), planes / bin_step);
  const int64_t bin_tasks = ceil_div(bins, bin_step), channel_tasks = ceil_div(p.channels, channel_step);
  const double work = kNanosecondsPerValue * p.roi_count * ps_channels(p) + 0.1 * p.images * map.image_stride;
  parallel_workers(p.images * channel_tasks * bin_tasks, threads_for(work, threads), [&] {
    return [&, sums = Scratch{}](int64_t task) mutable {
      const int bin = task % bin_tasks * bin_step, channel = task / bin_tasks % channel_tasks * channel_step;
      const int image = task / bin_tasks / channel_tasks;
      const Span some_bins{bin, lesser(bin + bin_step, bins)};
      const Span channels{channel, lesser(channel + channel_step, p.channels)};
      kernels.add_gradient(call, tables,
                           {image, order.starts[image], order.starts[image + 1], some_bins, channels}, sums);
    };
  });
}

}  // namespace

void ps_roi_align_forward(const Pooling& p, int ratio, int threads) {
  // With one bin it is roi_align, whose path for the smallest RoIs is quicker.
  if (ps_channels(p) == 1 && ratio > 0) return roi_align_forward(p, ps_sampling(ratio), threads);
  forward({p, true, ratio, false}, threads);
}

void ps_roi_align_backward(const Pooling& p, int ratio, int threads) {
  backward({with_plain_strides(p, ps_channels(p)), true, ratio, true}, threads);
}

void ps_roi_pool_forward(const Pooling& p, int threads) { forward({p, false, 0, false}, threads); }

void ps_roi_pool_backward(const Pooling& p, int threads) {
  backward({with_plain_strides(p, ps_channels(p)), false, 0, true}, threads);
}

}  // namespace roiops::cpu
