// The scores are read once, in the order of memory, and the (box, class) pairs that pass the threshold are
// listed. They go to NMS in rounds. Each round takes the best pairs that are left, together with those kept
// so far. Worse pairs never affect better ones, so once the output is full the rest are never sorted, and
// their boxes are never read.
#include "common/nms/select_detections.h"
#include "cpu/instruction_sets.h"
#include "cpu/nms/nms.h"
#include "cpu/parallel.h"
#include "cpu/sort.h"

namespace roiops::cpu {

ROIOPS_KERNEL_TABLE(ScanKernels, kScanKernels, scan_kernels)

namespace {

constexpr double kScoreCost = 0.15;  // nanoseconds

template <class S>
using List = std::vector<Passed<S>>;

template <class S>
bool is_before(Passed<S> a, Passed<S> b) {
  return (a.key < b.key) | ((a.key == b.key) & (a.index < b.index));
}

template <class S>
List<S> passing_pairs(const SelectDetections& p, int64_t image, int threads) {
  const ScoreLines lines = lines_of(p);
  const char* scores =
      static_cast<const char*>(p.scores) + image * p.score_strides[0] * bytes_of(p.score_dtype);
  const auto scan = scan_kernels().of[static_cast<int>(p.score_dtype)];
  const int64_t words = int64_t{lines.count} * ceil_div(lines.length, kWordScores);
  const int pieces = threads_for(kScoreCost * p.rows * p.columns, threads);
  std::vector<List<S>> lists(pieces);
  parallel_workers(pieces, pieces, [&] {
    return [&](int64_t piece) {
      Passed<S> found[kScannedWords * kWordScores];
      List<S> list;
      const auto end = static_cast<uint32_t>(words * (piece + 1) / pieces);
      for (auto word = static_cast<uint32_t>(words * piece / pieces); word < end; word += kScannedWords) {
        const Scan task{scores, lines, p.score_threshold, word, lesser(end - word, kScannedWords)};
        list.insert(list.end(), found, found + scan(task, found));
      }
      lists[piece] = std::move(list);
    };
  });
  for (int i = 1; i < pieces; ++i) lists[0].insert(lists[0].end(), lists[i].begin(), lists[i].end());
  return std::move(lists[0]);
}

// Takes about the best `wanted` out of `left`, or all if that would leave few. A sample sets the cut.
template <class S>
List<S> take_best(List<S>& left, size_t wanted) {
  if (2 * wanted > left.size()) return std::exchange(left, {});
  List<S> sample(16 * left.size() / wanted);
  for (size_t i = 0; i < sample.size(); ++i) {
    sample[i] = left[(i * 0x9e3779b9u & UINT32_MAX) * left.size() >> 32];  // avoids any period in the input
  }
  std::nth_element(sample.begin(), sample.begin() + 15, sample.end(), is_before<S>);
  const Passed<S> last = sample[15];
  List<S> best(2 * wanted);
  size_t taken = 0, staying = 0;
  for (const Passed<S> pair : left) {
    if (taken == best.size()) best.resize(2 * taken);
    const bool stays = is_before(last, pair);
    best[taken] = left[staying] = pair;
    taken += !stays, staying += stays;
  }
  best.resize(taken), left.resize(staying);
  return best;
}

template <class S>
void append_in_order(List<S> pairs, std::vector<int32_t>& indices) {
  const auto count = static_cast<int32_t>(pairs.size());
  const auto by_index = sorted_indices(count, [&](int32_t i) { return pairs[i].index; });
  auto order = sorted_indices(count, [&](int32_t i) { return pairs[by_index[i]].key; });
  for (int32_t& entry : order) entry = pairs[by_index[entry]].index;
  indices.insert(indices.end(), order.begin(), order.end());
}

// Reduces `indices`, which are in falling order of score, to the pairs that NMS keeps.
void suppress(const SelectDetections& p, int64_t image, std::vector<int32_t>& indices, int threads) {
  std::vector<int32_t> order(indices.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<int64_t> labels(indices.size()), keep(lesser<size_t>(p.max_output, indices.size()));
  with_element_type(p.box_dtype, [&](auto zero) {
    using T = decltype(zero);
    std::vector<Box<Work<T>>> boxes(indices.size());
    for (size_t i = 0; i < indices.size(); ++i) {
      const ScorePair pair = pair_at(p, indices[i]);
      boxes[i] = widen(box_of<T>(p, image, pair)), labels[i] = pair.column;
    }
    const Candidates candidates{p.box_dtype, boxes.data(), p.columns > 1 ? labels.data() : nullptr, order};
    keep.resize(keep_among_all(candidates, p.iou_threshold, keep.size(), keep.data(), threads));
  });
  for (size_t i = 0; i < keep.size(); ++i) indices[i] = indices[keep[i]];
  indices.resize(keep.size());
}

template <class S>
void select_for(const SelectDetections& p, int64_t image, int threads) {
  List<S> left = passing_pairs<S>(p, image, threads);
  std::vector<int32_t> kept;
  const size_t most = p.max_output;
  for (size_t wanted = most + most / 2 + 128; !left.empty() && kept.size() < most; wanted *= 4) {
    append_in_order(take_best(left, wanted), kept);
    suppress(p, image, kept, threads);
  }
  for (size_t i = 0; i < kept.size(); ++i) write_detection(p, image, i, kept[i]);
  const auto pad = [&](void* out, size_t bytes) {
    memset(static_cast<char*>(out) + (image * most + kept.size()) * bytes, 0, (most - kept.size()) * bytes);
  };
  pad(p.out_boxes, 4 * bytes_of(p.box_dtype));
  pad(p.out_scores, bytes_of(p.score_dtype));
  pad(p.out_labels, sizeof(int64_t));
  p.out_counts[image] = kept.size();
}

}  // namespace

void select_detections(const SelectDetections& p, int threads) {
  const double cost = kScoreCost * p.rows * p.columns + 40.0 * lesser(p.rows * p.columns, 4 * p.max_output);
  parallel_items(p.images, cost, threads, [&](int64_t image, int inner_threads) {
    with_work_type(p.score_dtype, [&](auto zero) { select_for<decltype(zero)>(p, image, inner_threads); });
  });
}

}  // namespace roiops::cpu
