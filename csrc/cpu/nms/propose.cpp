// The proposal stage of an RPN. A radix select finds the `pre_nms` best anchors of each level. Only those are
// decoded and sorted, and NMS follows with the levels as classes.
#include "common/nms/propose.h"
#include "cpu/nms/nms.h"
#include "cpu/parallel.h"

namespace roiops::cpu {
namespace {

// Appends, in rising order, the indices of the `wanted` best scores in [begin, end). The key of the last one
// in is found a byte at a time, among ever fewer keys.
template <class S>
void select_best(const S* scores, int32_t begin, int32_t end, int64_t wanted, std::vector<int32_t>& chosen) {
  using Key = RankKey<S>;
  std::vector<Key> keys(end - begin);
  for (int32_t i = begin; i < end; ++i) keys[i - begin] = rank_key(scores[i]);
  if (wanted == 0 || keys.empty()) return;
  int64_t ties = lesser<int64_t>(wanted, keys.size());  // how many of `near` are wanted
  std::vector<Key> near = keys;
  for (int shift = 8 * sizeof(Key) - 8, sign = 128; shift >= 0; shift -= 8, sign = 0) {
    const auto digit_of = [&](Key key) { return static_cast<int>((key >> shift & 255) ^ sign); };
    int32_t counts[256] = {};
    for (Key key : near) ++counts[digit_of(key)];
    int digit = 0;
    while (counts[digit] < ties) ties -= counts[digit++];
    size_t left = 0;
    for (Key key : near) near[left] = key, left += digit_of(key) == digit;
    near.resize(left);
  }
  const Key last = near[0];
  size_t size = chosen.size();
  chosen.resize(size + lesser<int64_t>(wanted, keys.size()) + 1);
  for (int32_t i = begin; i < end; ++i) {
    chosen[size] = i;
    size += keys[i - begin] == last ? ties-- > 0 : keys[i - begin] < last;
  }
  chosen.resize(size);
}

template <class W, class S>
void propose_for(const Propose& p, int64_t image, int threads) {
  const S* scores = static_cast<const S*>(p.scores) + image * p.count;
  std::vector<int32_t> anchors;
  for (int level = 0; level < p.level_count; ++level) {
    select_best(scores, level ? p.level_ends[level - 1] : 0, p.level_ends[level], p.pre_nms, anchors);
  }
  // Decoding in the anchors' order reads memory in order.
  std::vector<Box<W>> boxes(anchors.size());
  std::vector<S> box_scores(anchors.size());
  std::vector<int64_t> levels(anchors.size());
  std::vector<int32_t> large_enough;
  for (size_t i = 0; i < anchors.size(); ++i) {
    if (make_proposal(p, image, anchors[i], boxes[i])) large_enough.push_back(static_cast<int32_t>(i));
    box_scores[i] = scores[anchors[i]];
    levels[i] = level_of(p, anchors[i]);
  }
  const std::vector<int32_t> order = by_falling_score(p.score_dtype, box_scores.data(), large_enough);
  std::vector<int64_t> keep(lesser<int64_t>(p.post_nms, order.size()));
  const Candidates candidates{p.box_dtype, boxes.data(), p.level_count > 1 ? levels.data() : nullptr, order};
  const int64_t kept = keep_greedily(candidates, p.iou_threshold, keep.size(), keep.data(), threads);
  for (int64_t i = 0; i < p.post_nms; ++i) {
    static_cast<Box<W>*>(p.out_boxes)[image * p.post_nms + i] = i < kept ? boxes[keep[i]] : Box<W>{};
    static_cast<S*>(p.out_scores)[image * p.post_nms + i] = i < kept ? box_scores[keep[i]] : 0;
  }
  p.out_counts[image] = kept;
}

}  // namespace

void propose(const Propose& p, int threads) {
  with_work_type(p.box_dtype, [&](auto box_zero) {
    with_work_type(p.score_dtype, [&](auto score_zero) {
      parallel_items(p.images, 20.0 * p.count, threads, [&](int64_t image, int inner_threads) {
        propose_for<decltype(box_zero), decltype(score_zero)>(p, image, inner_threads);
      });
    });
  });
}

}  // namespace roiops::cpu
