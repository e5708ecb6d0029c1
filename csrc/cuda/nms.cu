// NMS lists the boxes that pass the score threshold, sorts them, and suppresses. Only the first step reads
// all the scores, and the host never learns how many have passed.
#include "cuda/ranking.cuh"
#include "cuda/suppress.cuh"

namespace roiops::cuda {
namespace {

struct Scratch {
  Ranking ranking;
  Board* boards;
  Zeroed zeroed;
  uint32_t* overlaps;
  size_t bytes;
};

Scratch lay_out(const Nms& p, void* memory) {
  Arena arena(memory);
  Scratch s{};
  s.ranking = {
      p.score_dtype, p.scores, p.images, p.count, 1, {0, static_cast<unsigned>(p.count)}, {}, {}, {}};
  s.boards = arena.take<Board>(p.images);
  if (has_score_threshold(p)) s.ranking.sizes = arena.take<unsigned>(p.images);
  s.zeroed = arena.all_so_far();
  s.ranking.take_items(arena);
  s.overlaps = arena.take<uint32_t>(p.images * overlap_words(p.count));
  s.bytes = arena.bytes();
  return s;
}

template <class S>
__global__ void __launch_bounds__(kStretchThreads)
    nms_forward_shortlist(const __grid_constant__ Ranking r, const S threshold) {
  shortlist(r, Stretch<S>(r), [&](S score) { return score > threshold; });
}

void rank_and_suppress(const Nms& p, const Queue& queue, decltype(suppress) suppress_boxes) {
  const Stream stream = queue.stream;
  const Scratch s = lay_out(p, queue.allocate(lay_out(p, nullptr).bytes));
  const Ranking& r = s.ranking;
  if (has_score_threshold(p)) {
    clear(s.zeroed, stream);
    with_work_type(p.score_dtype, [&](auto zero) {
      using S = decltype(zero);
      launch(nms_forward_shortlist<S>, p.images * stretches_per_image(r), kStretchThreads, stream, r,
             S(p.score_threshold));
    });
  }
  sort_lists(r, has_score_threshold(p) ? Zeroed{} : s.zeroed, stream);
  const Visits visits{static_cast<const int64_t*>(r.items), r.item_bytes() / 8, r.sizes, nullptr};
  suppress_boxes(p, visits, s.boards, s.overlaps, stream);
}

}  // namespace

void nms(const Nms& p, const Queue& queue) { rank_and_suppress(p, queue, suppress); }

void nms_rotated(const Nms& p, const Queue& queue) { rank_and_suppress(p, queue, suppress_rotated); }

}  // namespace roiops::cuda
