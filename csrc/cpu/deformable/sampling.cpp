// Threads share out images and heads, and cut those further only if they are too few. Going forward that is
// by queries. Going backward no two threads may add to one value, so attention is cut by levels, and
// convolution by channels. Each value then gets its terms in the order of the queries, at any thread count.
#include <vector>

#include "cpu/deformable/sampling_tasks.h"
#include "cpu/parallel.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(SamplingKernels, kSampling, sampling_kernels)

namespace {

constexpr int kChannelRun =
    32;  // threads that share a map's channels take at least two cache lines of each cell

int useful_threads(const Sampled& p, int points, int threads) {
  return threads_for(double(p.images) * p.heads * p.queries * points * (4 + 0.1 * p.channels), threads);
}

// The parts of each head that give every thread the same number of tasks, or at least several.
int parts_for(const Sampled& p, int threads) {
  const int64_t heads = int64_t{p.images} * p.heads;
  int parts = 1;
  while (heads * parts % threads != 0 && heads * parts < 4 * threads) ++parts;
  return parts;
}

SamplingTask whole_head(const Sampled& p, bool of_value = false, bool of_points = false) {
  return {0, 0, 0, p.queries, 0, p.channels, of_value, of_points};
}

void add_by_queries(std::vector<SamplingTask>& parts, SamplingTask task, int64_t units, int count) {
  const int64_t unit = task.end_query / units;
  for (int part = 0; part < count; ++part) {
    task.first_query = units * part / count * unit, task.end_query = units * (part + 1) / count * unit;
    if (task.first_query < task.end_query) parts.push_back(task);
  }
}

// Runs each of `parts` on each head.
template <class Op, class Kernel>
void run(const Op& p, const std::vector<SamplingTask>& parts, int threads, Kernel kernel) {
  const int64_t count = parts.size();
  parallel_workers(count * p.images * p.heads, threads, [&] {
    return [&, memory = SamplingMemory{}](int64_t index) mutable {
      SamplingTask task = parts[index % count];
      task.image = int(index / count / p.heads), task.head = int(index / count % p.heads);
      kernel(p, task, memory);
    };
  });
}

bool levels_follow_one_another(const Attention& p) {
  for (int level = 1; level < p.level_count; ++level) {
    const AttentionLevel& before = p.levels[level - 1];
    if (p.levels[level].first_cell < before.first_cell + before.height * before.width) return false;
  }
  return true;
}

}  // namespace

void ms_deform_attn_forward(const Attention& p, int threads) {
  threads = useful_threads(p, p.points, threads);
  SamplingTask task = whole_head(p);
  task.end_level = p.level_count;
  std::vector<SamplingTask> parts;
  add_by_queries(parts, task, p.queries, parts_for(p, threads));
  run(p, parts, threads, sampling_kernels().attention);
}

void ms_deform_attn_backward(const Attention& p, int threads) {
  if (!p.grad_value && !p.locations.grad) return;
  threads = useful_threads(p, 2 * p.points + int(lesser<int64_t>(p.cells / p.queries, 1 << 20)), threads);
  const int count = parts_for(p, threads);
  // With more threads than levels, the gradients of the points become tasks of their own.
  const bool apart = count > p.level_count || !p.grad_value;
  SamplingTask task = whole_head(p, p.grad_value, p.locations.grad && !apart);
  std::vector<SamplingTask> parts;
  const int runs = !p.grad_value ? 0 : levels_follow_one_another(p) ? lesser(count, p.level_count) : 1;
  for (int part = 0; part < runs; ++part) {
    task.first_level = p.level_count * part / runs, task.end_level = p.level_count * (part + 1) / runs;
    parts.push_back(task);
  }
  task = whole_head(p, false, true);
  task.end_level = p.level_count;
  if (p.locations.grad && apart) add_by_queries(parts, task, p.queries, count);
  run(p, parts, threads, sampling_kernels().attention);
}

void deform_conv2d_forward(const Convolution& p, int threads) {
  threads = useful_threads(p, 1, threads);
  std::vector<SamplingTask> parts;
  add_by_queries(parts, whole_head(p), p.pixels, parts_for(p, threads));
  run(p, parts, threads, sampling_kernels().convolution);
}

void deform_conv2d_backward(const Convolution& p, int threads) {
  if (!p.grad_value && !p.offset.grad) return;
  threads = useful_threads(p, 2, threads);
  const int count = parts_for(p, threads), channel_runs = ceil_div(p.channels, kChannelRun);
  SamplingTask task = whole_head(p, p.grad_value, p.offset.grad && count == 1);
  std::vector<SamplingTask> parts;
  const int runs = p.grad_value || count == 1 ? lesser(count, channel_runs) : 0;
  for (int64_t part = 0; part < runs; ++part) {
    task.first_channel = int(channel_runs * part / runs) * kChannelRun;
    task.end_channel = int(lesser<int64_t>(channel_runs * (part + 1) / runs * kChannelRun, p.channels));
    parts.push_back(task);
  }
  if (p.offset.grad && count > 1) add_by_queries(parts, whole_head(p, false, true), p.pixels, count);
  run(p, parts, threads, sampling_kernels().convolution);
}

void transpose(const Transposition& p, int threads) {
  const int64_t bands = ceil_div<int64_t>(p.columns, kTransposeBand);
  parallel_ranges(p.batch * bands, 0.2 * lesser(kTransposeBand, p.columns) * p.rows, threads,
                  [&](int64_t band, int64_t end) {
                    for (; band < end; ++band) {
                      const int first = int(band % bands) * kTransposeBand;
                      sampling_kernels().transpose(p, band / bands, first,
                                                   first + lesser(kTransposeBand, p.columns - first));
                    }
                  });
}

}  // namespace roiops::cpu
