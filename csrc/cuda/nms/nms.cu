// NMS lists the boxes that pass the score threshold, sorts that list (ranking.cu), and suppresses
// (suppress.cu). Only the first step reads all the scores, and the host never learns how many have passed.
#include "cuda/nms/nms_scratch.cuh"

namespace roiops::cuda {
namespace {

template <class S>
__global__ void __launch_bounds__(kSegmentThreads)
    nms_forward_shortlist(const __grid_constant__ Ranking r, const S threshold) {
  shortlist(r, Segment<S>(r), [&](S score) { return score > threshold; });
}

void rank_and_suppress(const Nms& p, const Queue& queue, decltype(suppress) suppress_boxes) {
  const Stream stream = queue.stream;
  const NmsScratch s = NmsScratch::allocate(p, has_score_threshold(p), queue);
  const Ranking& r = s.ranking;
  if (has_score_threshold(p)) {
    clear(s.zeroed, stream);
    with_work_type(p.score_dtype, [&](auto zero) {
      using S = decltype(zero);
      launch(nms_forward_shortlist<S>, p.images * segments_per_image(r), kSegmentThreads, stream, r,
             S(p.score_threshold));
    });
  }
  sort_lists(r, has_score_threshold(p) ? Zeroed{} : s.zeroed, stream);
  suppress_boxes(p, s.ordering(), s.states, s.overlaps, stream);
}

}  // namespace

void nms(const Nms& p, const Queue& queue) { rank_and_suppress(p, queue, suppress); }

void nms_rotated(const Nms& p, const Queue& queue) { rank_and_suppress(p, queue, suppress_rotated); }

}  // namespace roiops::cuda
