// The memory for ranking one list of candidates for each image, and suppressing them.
#pragma once

#include "cuda/nms/ranking.cuh"
#include "cuda/nms/suppress.cuh"

namespace roiops::cuda {

struct NmsScratch {
  Ranking ranking;
  ImageState* states;
  Zeroed zeroed;
  uint32_t* overlaps;
  size_t bytes;

  // Without a shortlist, every score is ranked.
  static NmsScratch allocate(const Nms& p, bool shortlisted, const Queue& queue) {
    return lay_out(p, shortlisted, queue.allocate(lay_out(p, shortlisted, nullptr).bytes));
  }

  Ordering ordering() const {
    return {static_cast<const int64_t*>(ranking.items), ranking.item_bytes() / 8, ranking.sizes, nullptr};
  }

 private:
  static NmsScratch lay_out(const Nms& p, bool shortlisted, void* memory) {
    Arena arena(memory);
    NmsScratch s{};
    s.ranking = {
        p.score_dtype, p.scores, p.images, p.count, 1, {0, static_cast<unsigned>(p.count)}, {}, {}, {}};
    s.states = arena.take<ImageState>(p.images);
    if (shortlisted) s.ranking.sizes = arena.take<unsigned>(p.images);
    s.zeroed = arena.all_so_far();
    s.ranking.take_items(arena);
    s.overlaps = arena.take<uint32_t>(p.images * overlap_words(p.count));
    s.bytes = arena.bytes();
    return s;
  }
};

}  // namespace roiops::cuda
