// Boxes are visited by falling score. One that no kept box overlaps too much is kept, and records its
// overlap with the boxes near it in a vectorised, branch-free sweep. Classes are independent problems.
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

template <class W>
class Suppressor {
 public:
  // `order` lists the boxes by falling score, and `dropped` has a flag for each of its entries.
  Suppressor(const Nms& p, const int32_t* order, char* dropped) : p_(p), order_(order), dropped_(dropped) {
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

  const Nms& p_;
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
int64_t suppress(const Nms& p, const int32_t* order, int32_t count, int threads) {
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
    return [&, suppressor = Suppressor<W>(p, order, dropped.data())](int64_t group) mutable {
      const int32_t size = starts[group + 1] - starts[group];
      if (size > 1) suppressor.run(&ranks[starts[group]], size);
    };
  });
  int64_t kept = 0;
  for (int32_t rank = 0; rank < count && kept < p.max_output; ++rank) {
    p.keep[kept] = order[rank];
    kept += !dropped[rank];
  }
  return kept;
}

}  // namespace

int64_t nms(const Nms& p, int threads) {
  const std::vector<int32_t> order = with_work_type(p.score_dtype, [&](auto zero) {
    const auto* scores = static_cast<const decltype(zero)*>(p.scores);
    return sorted_indices(static_cast<int32_t>(p.count), [&](int32_t i) { return rank_key(scores[i]); });
  });
  // Worse boxes never affect better ones, so try whether the best few already fill the output.
  for (int64_t tried = 2 * p.max_output + kFewBoxes;; tried *= 4) {
    const int32_t count = static_cast<int32_t>(2 * tried > p.count ? p.count : tried);
    const int64_t kept = with_work_type(
        p.box_dtype, [&](auto zero) { return suppress<decltype(zero)>(p, order.data(), count, threads); });
    if (kept == p.max_output || count == p.count) return kept;
  }
}

}  // namespace roiops::cpu
