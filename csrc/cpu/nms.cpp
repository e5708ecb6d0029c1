// A box that beats all its undecided rivals is kept, and drops them. That gives greedy NMS in whatever order
// the boxes are visited, provided that a box which loses waits until its best rival is decided. Classes are
// independent problems.
#include "cpu/nms.h"

#include <numeric>

#include "cpu/box_buckets.h"
#include "cpu/kernels.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"
#include "cpu/sort.h"

namespace roiops::cpu {
namespace {

// Below this, testing all later boxes is quicker than bucketing them.
constexpr int32_t kFewBoxes = 256;
// Visiting by score never waits, but jumps about in memory. Above this, visiting by place is quicker.
constexpr int32_t kManyBoxes = 1 << 15;
constexpr int32_t kAhead = 24;  // boxes fetched early when gathering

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
      run_contest_ = kernels().nms_contest_double;
    } else {
      run_contest_ = kernels().nms_contest_float;
    }
  }

  // Decides the boxes of one class, given as rising positions in `order`.
  void run(const int32_t* ranks, int32_t count) {
    const Box<W>* all = static_cast<const Box<W>*>(p_.boxes);
    boxes_.clear();
    ranks_.clear();
    boxes_.reserve(count);
    ranks_.reserve(count);
    for (int32_t i = 0; i < count; ++i) {
      __builtin_prefetch(all + order_[ranks[lesser(i + kAhead, count - 1)]]);
      const Box<W>& box = all[order_[ranks[i]]];
      if (!is_proper(box)) continue;  // it overlaps nothing, so it stays
      boxes_.push_back(box);
      ranks_.push_back(ranks[i]);
      dropped_[ranks[i]] = true;  // until it wins
    }
    count = static_cast<int32_t>(boxes_.size());
    if (count > kFewBoxes) {
      buckets_.build(boxes_, W(p_.iou_threshold), positions_);
    } else {
      positions_.resize(count);
      std::iota(positions_.begin(), positions_.end(), 0);
    }
    lay_out();
    if (count > kManyBoxes) {
      for (int32_t position = 0; position < count; ++position) decide(position);
      return;
    }
    // What happens after this class alone has filled the output cannot matter.
    for (int32_t i = 0, kept = 0; i < count && kept < p_.max_output; ++i) {
      if (standing_[positions_[i]] != kDecided<W>) kept += contest(positions_[i]) < 0;
    }
  }

 private:
  void lay_out() {
    const size_t pitch = ceil_div<size_t>(boxes_.size(), lanes_) * lanes_;
    storage_.assign(4 * pitch, 0);
    standing_.assign(pitch, kDecided<W>);
    columns_ = {storage_.data(), storage_.data() + pitch, storage_.data() + 2 * pitch,
                storage_.data() + 3 * pitch};
    for (size_t i = 0; i < boxes_.size(); ++i) standing_[positions_[i]] = static_cast<Rank<W>>(i);
    for (size_t at = 0; at < boxes_.size(); ++at) {
      __builtin_prefetch(&boxes_[standing_[lesser(at + kAhead, boxes_.size() - 1)]]);
      const Box<W> box = boxes_[standing_[at]];
      columns_.x1[at] = box.x1, columns_.y1[at] = box.y1, columns_.x2[at] = box.x2, columns_.y2[at] = box.y2;
    }
  }

  void decide(int32_t position) {
    for (waiting_.assign(1, position); !waiting_.empty();) {
      const int32_t rival = standing_[waiting_.back()] == kDecided<W> ? -1 : contest(waiting_.back());
      rival < 0 ? waiting_.pop_back() : waiting_.push_back(rival);
    }
  }

  // Keeps the box and returns -1, or returns the position of its best rival.
  int32_t contest(int32_t at) {
    size_t count = 0;
    // A run is rounded out to whole vectors: a true overlap with a further box is just as valid.
    const auto add_run = [&](int32_t begin, int32_t end) {
      const int32_t first = begin & -lanes_, more = begin < end ? ((end - 1 - first) >> lane_bits_) + 1 : 0;
      if (count + more + 4 > vectors_.size()) {
        vectors_.resize(2 * (count + more + 4));
        scratch_.resize(vectors_.size() * lanes_);
      }
      int32_t* to = &vectors_[count];
      int32_t i = 0;
      do {  // four at a time, so that short runs all take the same branches
        for (int j = 0; j < 4; ++j, ++i) to[i] = static_cast<int32_t>(first + (uint32_t(i) << lane_bits_));
      } while (i < more);
      count += more;
    };
    const int32_t boxes = static_cast<int32_t>(boxes_.size());
    if (boxes > kFewBoxes) {
      buckets_.near({columns_.x1[at], columns_.y1[at], columns_.x2[at], columns_.y2[at]}, add_run);
    } else {
      add_run(at + 1, boxes);
    }
    const Rank<W> own = standing_[at];
    const Rank<W> best = run_contest_({columns_, standing_.data(), W(p_.iou_threshold), at, vectors_.data(),
                                       static_cast<int64_t>(count), scratch_.data()});
    if (best != own) return positions_[best];
    dropped_[ranks_[own]] = false;
    return -1;
  }

  const Problem& p_;
  const int32_t* order_;
  char* dropped_;
  const int32_t lanes_ = kernels().vector_bytes / sizeof(W), lane_bits_ = __builtin_ctz(lanes_);
  RunContest<W> run_contest_;
  BoxBuckets<W> buckets_;
  // The proper boxes by falling score, with each one's entry in the order and its position below.
  std::vector<Box<W>> boxes_;
  std::vector<int32_t> ranks_, positions_;
  // By position.
  std::vector<W> storage_;
  BoxColumns<W> columns_;
  std::vector<Rank<W>> standing_;
  std::vector<int32_t> waiting_, vectors_;
  std::vector<W> scratch_;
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
