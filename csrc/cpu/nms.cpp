// Boxes are visited by falling score. One that no kept box overlaps too much is kept, and records its
// overlap with the boxes near it in a vectorised, branch-free sweep. Classes are independent problems.
#include "cpu/nms.h"

#include <numeric>

#include "cpu/box_buckets.h"
#include "cpu/kernels.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"
#include "cpu/sort.h"

namespace roiops::cpu {
namespace {

// Below this, sweeping all later boxes is quicker than bucketing them.
constexpr int32_t kFewBoxes = 256;
constexpr int32_t kWidestVector = 16;

struct Problem : Candidates {
  double iou_threshold;
  int64_t max_output;
  int64_t* keep;
};

template <class W>
class Suppressor {
 public:
  // `dropped` has a flag for each entry of the order.
  Suppressor(const Problem& p, char* dropped) : p_(p), order_(p.order.data()), dropped_(dropped) {
    if constexpr (std::is_same_v<W, double>) {
      sweep_ = kernels().nms_sweep_double;
    } else {
      sweep_ = kernels().nms_sweep_float;
    }
  }

  // Decides the boxes of one class, given as rising positions in `order`.
  void run(const int32_t* ranks, int32_t count) {
    boxes_.clear();
    ranks_.clear();
    boxes_.reserve(count);
    ranks_.reserve(count);
    for (int32_t i = 0; i < count; ++i) {
      const Box<W>& box = static_cast<const Box<W>*>(p_.boxes)[order_[ranks[i]]];
      if (!is_proper(box)) continue;  // it overlaps nothing, so it stays
      boxes_.push_back(box);
      ranks_.push_back(ranks[i]);
    }
    count = static_cast<int32_t>(boxes_.size());
    const W threshold = W(p_.iou_threshold);
    const bool bucketed = count > kFewBoxes;
    if (bucketed) {
      buckets_.build(boxes_, threshold, positions_);
    } else {
      positions_.resize(count);
      std::iota(positions_.begin(), positions_.end(), 0);
    }
    const BoxColumns<W> columns = lay_out();
    // What happens after this class alone has filled the output cannot matter.
    for (int32_t i = 0, kept = 0; i < count && kept < p_.max_output; ++i) {
      if (columns.overlap[positions_[i]] > threshold) {
        dropped_[ranks_[i]] = true;
        continue;
      }
      ++kept;
      const auto sweep = [&](int32_t begin, int32_t end) { sweep_(boxes_[i], columns, begin, end); };
      bucketed ? buckets_.near(boxes_[i], sweep) : sweep(i + 1, count);
    }
  }

 private:
  BoxColumns<W> lay_out() {
    const size_t pitch = boxes_.size() + kWidestVector;
    storage_.assign(5 * pitch, 0);
    W* data = storage_.data();
    const BoxColumns<W> columns{data, data + pitch, data + 2 * pitch, data + 3 * pitch, data + 4 * pitch};
    for (size_t i = 0; i < boxes_.size(); ++i) {
      columns.x1[positions_[i]] = boxes_[i].x1;
      columns.y1[positions_[i]] = boxes_[i].y1;
      columns.x2[positions_[i]] = boxes_[i].x2;
      columns.y2[positions_[i]] = boxes_[i].y2;
    }
    return columns;
  }

  const Problem& p_;
  const int32_t* order_;
  char* dropped_;
  Sweep<W> sweep_;
  BoxBuckets<W> buckets_;
  std::vector<Box<W>> boxes_;
  std::vector<int32_t> ranks_, positions_;
  std::vector<W> storage_;
};

// NMS of the best `count` boxes. Returns how many it kept.
template <class W>
int64_t suppress(const Problem& p, int32_t count, int threads) {
  const int32_t* order = p.order.data();
  std::vector<int32_t> ranks(count), starts{0};
  if (p.classes) {
    const auto class_of = [&](int32_t rank) { return p.classes[order[rank]]; };
    ranks = sorted_indices(count, class_of);
    for (int32_t i = 1; i < count; ++i) {
      if (class_of(ranks[i]) != class_of(ranks[i - 1])) starts.push_back(i);
    }
  } else {
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  starts.push_back(count);
  std::vector<char> dropped(count);
  parallel_workers(starts.size() - 1, threads_for(20.0 * count, threads), [&] {
    return [&, suppressor = Suppressor<W>(p, dropped.data())](int64_t group) mutable {
      const int32_t size = starts[group + 1] - starts[group];
      if (size > 1) suppressor.run(&ranks[starts[group]], size);
    };
  });
  int64_t kept = 0;
  for (int32_t rank = 0; rank < count && kept < p.max_output; ++rank) {
    ranks[kept] = order[rank];
    kept += !dropped[rank];
  }
  std::copy_n(ranks.begin(), kept, p.keep);
  return kept;
}

}  // namespace

std::vector<int32_t> by_falling_score(DType dtype, const void* scores, const std::vector<int32_t>& indices) {
  std::vector<int32_t> order = with_work_type(dtype, [&](auto zero) {
    const auto* values = static_cast<const decltype(zero)*>(scores);
    return sorted_indices(static_cast<int32_t>(indices.size()),
                          [&](int32_t i) { return rank_key(values[indices[i]]); });
  });
  for (int32_t& entry : order) entry = indices[entry];
  return order;
}

int64_t keep_greedily(const Candidates& candidates, double iou_threshold, int64_t max_output, int64_t* keep,
                      int threads) {
  const Problem p{candidates, iou_threshold, max_output, keep};
  const int64_t all = p.order.size();
  // Worse boxes never affect better ones, so try whether the best few already fill the output.
  for (int64_t tried = 2 * max_output + kFewBoxes;; tried *= 4) {
    const int32_t count = static_cast<int32_t>(2 * tried > all ? all : tried);
    const int64_t kept =
        with_work_type(p.dtype, [&](auto zero) { return suppress<decltype(zero)>(p, count, threads); });
    if (kept == max_output || count == all) return kept;
  }
}

void nms(const Nms& p, int threads) {
  parallel_items(p.images, 50.0 * p.count, threads, [&](int64_t image, int inner_threads) {
    const int64_t first = image * p.count;
    std::vector<int32_t> indices(p.count);
    size_t count = 0;
    for (int32_t i = 0; i < p.count; ++i) {
      indices[count] = i;
      count += !has_score_threshold(p) || scores_above_threshold(p, first + i);
    }
    indices.resize(count);
    const auto at = [&](const void* values, DType dtype, int64_t index) {
      return static_cast<const char*>(values) + index * (dtype == DType::kFloat64 ? 8 : 4);
    };
    const std::vector<int32_t> order =
        by_falling_score(p.score_dtype, at(p.scores, p.score_dtype, first), indices);
    const Candidates candidates{p.box_dtype, at(p.boxes, p.box_dtype, 4 * first),
                                p.classes ? p.classes + first : nullptr, order};
    p.kept[image] = keep_greedily(candidates, p.iou_threshold, p.max_output, p.keep + image * p.max_output,
                                  inner_threads);
  });
}

}  // namespace roiops::cpu
