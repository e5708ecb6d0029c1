// Soft-NMS. The candidates are stored class by class, and within a large class in the order of box_buckets.h,
// so that a selected box decays only a few vectors of neighbours. A priority tree over the vectors finds the
// next box. It may overrate a vector that has decayed, and is corrected only when that vector comes to the
// top. The `exp` is our own (common/nms/soft_nms.h), because a last bit could reorder two scores.
#include <deque>

#include "cpu/nms/box_buckets.h"
#include "cpu/nms/soft_nms_kernels.h"
#include "cpu/sort.h"

namespace roiops::cpu {
namespace {

constexpr int32_t kFewVectors = 24;  // up to which decaying a whole class is quicker than searching it

template <class W>
class SoftSuppressor {
 public:
  SoftSuppressor(const SoftNms& p, const SoftNmsKernels<W>& kernels)
      : p_(p), kernels_(kernels), decay_(Decay<W>::of(p)), places_(p.count) {
    lay_out();
    const int32_t vectors = static_cast<int32_t>(indices_.size() >> lane_bits_);
    leaves_ = greater(vectors, 1);
    tree_.assign(2 * leaves_, kNone);
    for (int32_t v = 0; v < vectors; ++v) tree_[leaves_ + v] = kernels_.best(candidates_, v);
    for (size_t node = leaves_ - 1; node > 0; --node)
      tree_[node] = lesser(tree_[2 * node], tree_[2 * node + 1]);
    listed_at_.assign(vectors, -1);
    listed_.resize(vectors + 1);
  }

  int64_t run() {
    int32_t kept = 0;
    while (kept < p_.max_output && tree_[1] != kNone) {
      const SortKey<W> top = tree_[1];
      const uint32_t index = static_cast<uint32_t>(top);
      const auto [position, group] = places_[index];
      W& score = candidates_.scores[position];
      if (sort_key(score, index) == top) {
        p_.keep[kept] = index;
        static_cast<W*>(p_.new_scores)[kept] = std::exchange(score, NAN);
        if (group >= 0) decay_around(position, groups_[group], kept);
        ++kept;
      }
      correct(position >> lane_bits_);
    }
    return kept;
  }

 private:
  struct Group {
    ClassRange members;
    const BoxBuckets<W>* buckets;  // null for a small class
  };

  struct Place {
    int32_t position, group;  // the group is -1 for a box that overlaps nothing
  };

  void lay_out() {
    const Box<W>* boxes = static_cast<const Box<W>*>(p_.boxes);
    const W* scores = static_cast<const W*>(p_.scores);
    std::vector<int32_t> proper, isolated;
    proper.reserve(p_.count);
    for (int32_t i = 0; i < p_.count; ++i) {
      if (!decay_.may_be_taken(scores[i])) continue;
      (is_proper(boxes[i]) && area(boxes[i]) > 0 && decay_.iou_threshold < 1 ? proper : isolated)
          .push_back(i);
    }
    const size_t pitch = ceil_div<size_t>(proper.size() + isolated.size(), 16) * 16;
    values_.resize(5 * pitch), indices_.resize(pitch);
    W* v = values_.data();
    candidates_ = {decay_, {v, v + pitch, v + 2 * pitch, v + 3 * pitch}, v + 4 * pitch, indices_.data()};
    std::fill_n(candidates_.scores, pitch, NAN);
    const auto put = [&](int32_t index, Place place, const Box<W>& box) {
      const int32_t at = (places_[index] = place).position;
      const BoxColumns<W>& to = candidates_.boxes;
      to.x1[at] = box.x1, to.y1[at] = box.y1, to.x2[at] = box.x2, to.y2[at] = box.y2;
      candidates_.scores[at] = scores[index], indices_[at] = index;
    };

    const int32_t count = static_cast<int32_t>(proper.size());
    const auto class_of = [&](int32_t index) { return p_.classes ? p_.classes[index] : 0; };
    std::vector<int32_t> order = sorted_indices(count, [&](int32_t i) { return class_of(proper[i]); });
    std::vector<Box<W>> sorted(count);
    for (int32_t i = 0; i < count; ++i) sorted[i] = boxes[order[i] = proper[order[i]]];
    std::vector<int32_t>& offsets = proper;
    for (int32_t begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && class_of(order[end]) == class_of(order[begin])) ++end;
      const bool searched = end - begin > kFewVectors << lane_bits_;
      if (searched)
        buckets_.emplace_back().build(&sorted[begin], end - begin, decay_.iou_threshold, &offsets[begin]);
      for (int32_t i = begin; i < end; ++i)
        put(order[i], {searched ? begin + offsets[i] : i, static_cast<int32_t>(groups_.size())}, sorted[i]);
      groups_.push_back({{begin, end}, searched ? &buckets_.back() : nullptr});
    }
    for (size_t i = 0; i < isolated.size(); ++i) put(isolated[i], {static_cast<int32_t>(count + i), -1}, {});
  }

  void decay_around(int32_t at, const Group& group, int32_t step) {
    const bool rising = decay_.scores_may_rise();
    const int32_t first = group.members.begin, bits = lane_bits_;
    int32_t *const listed = listed_.data(), *const listed_at = listed_at_.data(), count = 0;
    const SortKey<W>* leaves = &tree_[leaves_];
    // Runs may share a vector, which must decay once.
    const auto add_run = [&](int32_t begin, int32_t end) {
      if (begin >= end) return;
      for (int32_t v = (first + begin) >> bits; v <= (first + end - 1) >> bits; ++v) {
        listed[count] = v;
        count += (std::exchange(listed_at[v], step) != step) & ((leaves[v] != kNone) | rising);
      }
    };
    if (const BoxColumns<W>& b = candidates_.boxes; group.buckets) {
      group.buckets->near({b.x1[at], b.y1[at], b.x2[at], b.y2[at]}, add_run);
    } else {
      add_run(0, group.members.end - first);
    }
    kernels_.decay(candidates_, at, group.members, listed, count);
    for (int32_t i = 0; rising && i < count; ++i) correct(listed[i]);
  }

  void correct(int32_t vector) {
    SortKey<W>*const tree = tree_.data(), best = kernels_.best(candidates_, vector);
    size_t node = leaves_ + vector;
    for (; node > 1; node /= 2) best = lesser(tree[node] = best, tree[node ^ 1]);
    tree[1] = best;
  }

  static inline const SortKey<W> kNone = sort_key(W(NAN), 0);

  const SoftNms& p_;
  const SoftNmsKernels<W>& kernels_;
  const Decay<W> decay_;
  const int lane_bits_ = __builtin_ctz(instruction_set().vector_bytes / sizeof(W));
  std::vector<Place> places_;  // by index
  std::vector<Group> groups_;
  std::deque<BoxBuckets<W>> buckets_;
  std::vector<W> values_;
  std::vector<RankKey<W>> indices_;
  SoftCandidates<W> candidates_;
  size_t leaves_;
  std::vector<SortKey<W>> tree_;             // the root is node 1
  std::vector<int32_t> listed_, listed_at_;  // the vectors to decay, and the last step that listed each
};

}  // namespace

void soft_nms(const SoftNms& p, int) {
  *p.kept = p.dtype == DType::kFloat64 ? SoftSuppressor<double>(p, soft_nms_of_double()).run()
                                       : SoftSuppressor<float>(p, soft_nms_of_float()).run();
}

}  // namespace roiops::cpu
