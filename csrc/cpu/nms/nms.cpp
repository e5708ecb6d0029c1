// Greedy NMS of upright and rotated boxes. The scores are sorted with a radix sort, and each class is an
// independent problem. With `max_output`, the best few boxes are tried first.
//
// A class of up to kAllPairsVectors vectors of boxes tests every pair. A larger one uses a spatial index
// (box_buckets.h, rotated_buckets.h) to find each box's neighbours, which are the boxes that overlap it by
// more than the threshold. That removes the quadratic term and changes no result.
//
// A box is kept if it outscores all its undecided neighbours, and those are then suppressed. Otherwise it
// waits, and is tried again once its highest-scoring neighbour is decided. This rule gives greedy NMS in
// whatever order the boxes are tried, so the order is chosen for speed. Boxes of rare shapes go first, and
// later searches skip them. More than 32,768 boxes are taken by position, or strip by strip if many have to
// wait, which stays in cache. If waiting wastes too many long searches, the rest are taken by score, in which
// order no box waits.
#include "cpu/nms/nms.h"

#include <numeric>
#include <tuple>
#include <utility>

#include "common/nms/nms.h"
#include "cpu/memory.h"
#include "cpu/nms/box_buckets.h"
#include "cpu/nms/nms_kernels.h"
#include "cpu/nms/rotated_buckets.h"
#include "cpu/parallel.h"
#include "cpu/sort.h"

namespace roiops::cpu {
namespace {

constexpr int32_t kAhead = 24;            // boxes fetched early when gathering
constexpr int32_t kStripBoxes = 1 << 14;  // these and their neighbours fit in a core's cache
constexpr int32_t kSampled = 16;
constexpr int32_t kShortSearch = 64;  // vectors

// Room for the widest vector.
struct alignas(64) Line {
  char bytes[64];
};

struct Problem : Candidates {
  double iou_threshold;
  int64_t max_output;
  int64_t* keep;
};

// What differs between upright and rotated boxes, beside their buckets and vector kernels.
template <class W>
Box<W> prepared(const Box<W>& box) {
  return box;
}
template <class W>
PreparedBox<W> prepared(const RotatedBox<W>& box) {
  return prepare_rotated(box);
}

// A box that does not compete overlaps nothing, so it is always kept.
template <class W>
bool competes(const Box<W>& box) {
  return is_proper(box) && area(box) > 0;
}
template <class W>
bool competes(const PreparedBox<W>& box) {
  return box.half_width > 0;
}

template <class W>
std::pair<W, W> place_of(const Box<W>& box) {
  return {box.x1, box.y1};
}
template <class W>
std::pair<W, W> place_of(const PreparedBox<W>& box) {
  return {box.x, box.y};
}

template <class W>
int32_t lanes() {
  return instruction_set().vector_bytes / sizeof(W);
}

// Returns the boxes' indices, strip by strip of the image and rising within each. Strips hold about equal
// shares.
template <template <class> class Shape, class W>
std::vector<int32_t> by_strip(const Shape<W>* boxes, int32_t count) {
  constexpr int kSamples = 512;
  W xs[kSamples], ys[kSamples];
  for (int64_t i = 0; i < kSamples; ++i) {
    std::tie(xs[i], ys[i]) = place_of(boxes[i * count / kSamples]);
  }
  const auto spread = [](W* values) {
    std::sort(values, values + kSamples);
    return values[3 * kSamples / 4] - values[kSamples / 4];
  };
  const bool upright = spread(xs) > 8 * spread(ys);  // buckets run along x, which favours horizontal strips
  const W* cuts = upright ? xs : ys;
  const int finest = greater<int>(1, int64_t{kSamples} * kStripBoxes / count);
  return sorted_indices(count, [&](int32_t i) {
    const W place = upright ? place_of(boxes[i]).first : place_of(boxes[i]).second;
    int32_t strip = 0;
    for (int step = kSamples / 2; step >= finest; step /= 2) strip += step * (place >= cuts[strip + step]);
    return strip;
  });
}

// NMS of one large class, in which each box is compared only with the boxes near it.
template <template <class> class Shape, class W>
class BucketedNms {
 public:
  // `ranks` are the boxes' rising positions in the order. `dropped` has a flag for each entry of the order.
  BucketedNms(const Problem& p, const int32_t* ranks, int32_t count, char* dropped)
      : p_(p), dropped_(dropped), pitch_(ceil_div<size_t>(count, 16) * 16) {
    memory_.hold<char>(pitch_ *
                       (2 * sizeof(Shape<W>) + sizeof(Rank<W>) + 2 * sizeof(int32_t) + sizeof(bool)));
    W* values = reinterpret_cast<W*>(memory_.data());
    columns_ = columns_from<Shape>(values, pitch_);
    rank_at_ = reinterpret_cast<Rank<W>*>(memory_.data() + sizeof(Shape<W>) * pitch_);
    boxes_ = reinterpret_cast<Shape<W>*>(rank_at_ + pitch_);
    ranks_ = reinterpret_cast<int32_t*>(boxes_ + pitch_);
    positions_ = ranks_ + pitch_;
    kept_ = reinterpret_cast<bool*>(positions_ + pitch_);
    std::fill_n(kept_, count, false);
    gather(ranks, count);
    if constexpr (!kRotated<Shape>) {
      while (count_ >= kSampled && best_drops_many()) keep_best();
    }
    pitch_ = ceil_div<size_t>(count_, 16) * 16;
    buckets_.build(boxes_, count_, W(p.iou_threshold), positions_);
    lay_out();
  }

  void run() {
    // Once the boxes of rare shapes are decided, no search need look for them.
    for (int32_t at = buckets_.first_rare(); at < count_ && wait_budget_ > 0; ++at) decide(at);
    if (wait_budget_ > 0) buckets_.forget_rare();
    // In the order of scores no box waits, but the reads jump about in memory.
    const bool done = count_ > 2 * kStripBoxes && (decide_by_place() || decide_by_strip());
    // What happens after this class alone has filled the output cannot matter.
    for (int32_t i = 0, kept = 0; !done && i < count_ && kept < p_.max_output; ++i) {
      decide(positions_[i]);
      kept += kept_[i];
    }
    for (int32_t i = 0, count = count_; i < count; ++i) dropped_[ranks_[i]] = !kept_[i];
  }

 private:
  // This is the fastest order while few boxes wait. It and the next function return whether they decided
  // every box.
  bool decide_by_place() {
    keeps_ = waits_ = 0;
    for (int32_t at = 0; at < count_; ++at) {
      if (waits_ > keeps_ / 4 + 256 || wait_budget_ <= 0) return false;
      decide(at);
    }
    return wait_budget_ > 0;
  }

  // Only boxes at the edge of a strip wait.
  bool decide_by_strip() {
    std::vector<int32_t> sequence = by_strip(boxes_, count_);
    for (int32_t& entry : sequence) entry = positions_[entry];
    for (int32_t i = 0; i < count_ && wait_budget_ > 0; ++i) decide(sequence[i]);
    return wait_budget_ > 0;
  }

  void gather(const int32_t* ranks, int32_t count) {
    const auto* all = static_cast<const Given<Shape, W>*>(p_.boxes);
    const int32_t* order = p_.order.data();
    int32_t taken = 0;
    for (int32_t i = 0; i < count; ++i) {
      __builtin_prefetch(all + order[ranks[i + lesser(kAhead, count - 1 - i)]]);
      const Shape<W> box = prepared(all[order[ranks[i]]]);
      boxes_[taken] = box;
      ranks_[taken] = ranks[i];
      taken += competes(box);
    }
    count_ = taken;
  }

  // In a dense cluster, one pass over upright boxes costs less than sorting them into buckets.
  bool best_drops_many() const {
    int hits = 0;
    for (int64_t i = 1; i <= kSampled; ++i) {
      hits += iou(boxes_[0], boxes_[i * (count_ - 1) / kSampled]) > W(p_.iou_threshold);
    }
    return hits > kSampled / 4 && count_ < 7 * before_ / 8;
  }

  void keep_best() {
    const Box<W> best = boxes_[0];
    const W threshold = W(p_.iou_threshold);
    Box<W>* const boxes = boxes_;
    int32_t *const ranks = ranks_, left = 0;
    char* const dropped = dropped_;
    before_ = count_;
    for (int32_t i = 1, count = count_; i < count; ++i) {
      const bool loses = iou(best, boxes[i]) > threshold;
      dropped[ranks[i]] = loses;
      boxes[left] = boxes[i], ranks[left] = ranks[i];
      left += !loses;
    }
    count_ = left;
  }

  void lay_out() {
    const size_t count = count_;
    for (size_t i = 0; i < count; ++i) rank_at_[positions_[i]] = static_cast<Rank<W>>(i);
    std::fill(rank_at_ + count, rank_at_ + pitch_, kDecided<W>);
    for (size_t at = 0; at < pitch_; ++at) {
      if (at + kAhead < count) __builtin_prefetch(boxes_ + rank_at_[at + kAhead]);
      set_box(columns_, at, at < count ? boxes_[rank_at_[at]] : Shape<W>{});
    }
  }

  // Leaves the box undecided if it has to wait after the budget for waiting is spent.
  void decide(int32_t position) {
    for (;;) {
      if (const int32_t neighbour = rank_at_[position] == kDecided<W> ? -1 : keep_if_best(position);
          neighbour >= 0) {
        if (wait_budget_ <= 0) return waiting_.clear();
        waiting_.push_back(std::exchange(position, neighbour));
      } else if (waiting_.empty()) {
        return;
      } else {
        position = waiting_.back();
        waiting_.pop_back();
      }
    }
  }

  // Keeps the box and returns -1, or returns the position of its highest-scoring neighbour.
  int32_t keep_if_best(int32_t at) {
    size_t count = 0;
    const int32_t lanes = lanes_, lane_bits = __builtin_ctz(lanes);
    // A run is rounded out to whole vectors: a true overlap with a further box is just as valid.
    const auto add_run = [&](int32_t begin, int32_t end) {
      const int32_t first = begin & -lanes, more = (((end - 1 - first) >> lane_bits) + 1) & -(begin < end);
      if (count + more + 4 > vectors_.size()) {
        vectors_.resize(2 * (count + more + 4));
        scratch_.resize(vectors_.size());
      }
      int32_t* to = &vectors_[count];
      int32_t i = 0;
      do {  // four at a time, so that short runs all take the same branches
        for (int j = 0; j < 4; ++j, ++i) to[i] = static_cast<int32_t>(first + (uint32_t(i) << lane_bits));
      } while (i < more);
      count += more;
    };
    buckets_.near(box_at(columns_, at), add_run);
    const Rank<W> own = rank_at_[at];
    const Rank<W> best = kernels_.keep_if_best({columns_, rank_at_, W(p_.iou_threshold), at, vectors_.data(),
                                                static_cast<int64_t>(count), scratch_.data()});
    if (best != own) {
      ++waits_, wait_budget_ -= greater<int64_t>(0, count - kShortSearch);
      return positions_[best];
    }
    ++keeps_, kept_[own] = true;
    return -1;
  }

  const Problem& p_;
  char* const dropped_;
  const NmsKernels<Shape, W>& kernels_ = nms_kernels();
  const int32_t lanes_ = lanes<W>();
  size_t pitch_;
  // One block holds the arrays below. malloc would return several to the system after every call.
  Scratch memory_;
  // These hold the competing boxes by falling score. For each they give its entry in the order, its position
  // in the spatial index, and whether it is kept.
  int32_t count_;
  int64_t before_ = int64_t{1} << 40;  // the count before keep_best, which must pay to be tried again
  Shape<W>* boxes_;
  int32_t *ranks_, *positions_;
  bool* kept_;
  // These are in the order of the spatial index.
  Shape<W*> columns_;
  Rank<W>* rank_at_;
  std::conditional_t<kRotated<Shape>, RotatedBuckets<W>, BoxBuckets<W>> buckets_;
  // A box that waits searches again, perhaps once for each of its neighbours. After long searches have wasted
  // this many vectors, the remaining boxes are taken by score.
  int64_t wait_budget_ = 2 * pitch_;
  int64_t keeps_ = 0, waits_ = 0;
  std::vector<int32_t> waiting_, vectors_;
  std::vector<Line> scratch_;
};

// NMS of a few boxes, whose indices `index_of` gives by falling score. Calls keep(i) for each that stays.
template <template <class> class Shape, class W, class IndexOf, class Keep>
int32_t all_pairs(const Problem& p, int32_t count, IndexOf index_of, Keep keep) {
  Given<Shape, W> boxes[kAllPairsVectors<Shape> * sizeof(Line) / sizeof(W)];
  int32_t kept[std::size(boxes)];
  for (int32_t i = 0; i < count; ++i) boxes[i] = static_cast<const Given<Shape, W>*>(p.boxes)[index_of(i)];
  const NmsKernels<Shape, W>& kernels = nms_kernels();
  const int32_t total = kernels.all_pairs(boxes, count, W(p.iou_threshold), p.max_output, kept);
  for (int32_t i = 0; i < total; ++i) keep(kept[i]);
  return total;
}

// NMS of the best `count` boxes. Returns how many it kept.
template <template <class> class Shape, class W>
int64_t suppress(const Problem& p, int32_t count, int threads) {
  const int32_t* order = p.order.data();
  int64_t* keep = p.keep;
  // Rounding is monotonic, so an intersection is at most either area, and the union is at least the
  // intersection. Even a rounded IoU therefore never exceeds 1.
  if (W(p.iou_threshold) >= 1 || count < 2)
    return std::copy_n(order, lesser<int64_t>(count, p.max_output), keep) - keep;
  const int32_t few = kAllPairsVectors<Shape> * lanes<W>();
  if (!p.classes && count <= few) {
    return all_pairs<Shape, W>(
        p, count, [&](int32_t i) { return order[i]; }, [&](int32_t i) { *keep++ = order[i]; });
  }
  const auto class_of = [&](int32_t rank) { return p.classes ? p.classes[order[rank]] : 0; };
  std::vector<int32_t> ranks = sorted_indices(count, class_of), starts;
  starts.reserve(lesser(count, 127) + 1);
  starts.push_back(0);
  for (int32_t i = 1; p.classes && i < count; ++i) {
    if (class_of(ranks[i]) != class_of(ranks[i - 1])) starts.push_back(i);
  }
  starts.push_back(count);
  std::vector<char> dropped(count);
  parallel_workers(starts.size() - 1, threads_for((kRotated<Shape> ? 60.0 : 20.0) * count, threads), [&] {
    return [&](int64_t group) {
      const int32_t *own = &ranks[starts[group]], size = starts[group + 1] - starts[group];
      if (size > few) {
        BucketedNms<Shape, W>(p, own, size, dropped.data()).run();
      } else if (size > 1) {
        for (int32_t i = 0; i < size; ++i) dropped[own[i]] = true;
        all_pairs<Shape, W>(
            p, size, [&](int32_t i) { return order[own[i]]; }, [&](int32_t i) { dropped[own[i]] = false; });
      }
    };
  });
  int64_t kept = 0;
  for (int32_t rank = 0; rank < count && kept < p.max_output; ++rank) {
    ranks[kept] = order[rank];
    kept += !dropped[rank];
  }
  std::copy_n(ranks.begin(), kept, keep);
  return kept;
}

int64_t suppress_best(const Problem& p, int32_t count, int threads) {
  return with_work_type(p.dtype, [&](auto zero) {
    using W = decltype(zero);
    return p.rotated ? suppress<PreparedBox, W>(p, count, threads) : suppress<Box, W>(p, count, threads);
  });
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
  for (int64_t tried = 2 * max_output + 256;; tried *= 4) {
    const int32_t count = static_cast<int32_t>(2 * tried > all ? all : tried);
    const int64_t kept = suppress_best(p, count, threads);
    if (kept == max_output || count == all) return kept;
  }
}

int64_t keep_among_all(const Candidates& candidates, double iou_threshold, int64_t max_output, int64_t* keep,
                       int threads) {
  const auto count = static_cast<int32_t>(candidates.order.size());
  return suppress_best({candidates, iou_threshold, max_output, keep}, count, threads);
}

static void each_image(const Nms& p, bool rotated, int threads) {
  parallel_items(p.images, 50.0 * p.count, threads, [&](int64_t image, int inner_threads) {
    const int64_t first = image * p.count;
    std::vector<int32_t> indices(p.count);
    std::iota(indices.begin(), indices.end(), 0);
    if (has_score_threshold(p)) {
      size_t count = 0;
      for (int32_t i = 0; i < p.count; ++i) indices[count] = i, count += scores_above_threshold(p, first + i);
      indices.resize(count);
    }
    const auto at = [&](const void* values, DType dtype, int64_t index) {
      return static_cast<const char*>(values) + index * (dtype == DType::kFloat64 ? 8 : 4);
    };
    const std::vector<int32_t> order =
        by_falling_score(p.score_dtype, at(p.scores, p.score_dtype, first), indices);
    const Candidates candidates{p.box_dtype, at(p.boxes, p.box_dtype, (rotated ? 5 : 4) * first),
                                p.classes ? p.classes + first : nullptr, order, rotated};
    p.kept[image] = keep_greedily(candidates, p.iou_threshold, p.max_output, p.keep + image * p.max_output,
                                  inner_threads);
  });
}

void nms(const Nms& p, int threads) { each_image(p, false, threads); }
void nms_rotated(const Nms& p, int threads) { each_image(p, true, threads); }

}  // namespace roiops::cpu
