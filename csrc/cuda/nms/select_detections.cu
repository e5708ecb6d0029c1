// The steps of NMS, on the indices of pairs. The scores are read once, in the order of memory, and
// suppression fetches each candidate's box from where it lies. It lists the kept pairs in the output's
// labels, which the last kernel replaces.
#include "cuda/idioms.cuh"
#include "cuda/nms/nms_scratch.cuh"

namespace roiops::cuda {
namespace {

constexpr int kThreads = 128;

struct Reading {
  ScoreLines lines;
  Divisor length;
  int64_t image_stride;
};

// A stretch of an image's scores, counted through its lines.
template <class T>
struct PairStretch {
  static constexpr int level = 0;
  const Reading& reading;
  int64_t image, list;
  unsigned first, end;
  Work<T> scores[kScoresPerThread];

  __device__ __forceinline__ PairStretch(const Ranking& r, const Reading& reading)
      : reading(reading), end(r.bounds[1]) {
    const unsigned stretches = ceil_div(end, kStretch);
    image = list = blockIdx.x / stretches;
    first = blockIdx.x % stretches * kStretch + threadIdx.x;
    const T* all = static_cast<const T*>(r.scores) + image * reading.image_stride;
    T values[kScoresPerThread];
    each<kScoresPerThread>([&](int k) {
      uint32_t line = lesser(place(k), end - 1);
      const uint32_t at = reading.length.take(line);
      values[k] = load(all + (line * reading.lines.pitch + at));
    });
    each<kScoresPerThread>([&](int k) { scores[k] = widen(values[k]); });
  }

  __device__ __forceinline__ unsigned place(int k) const { return first + k * kStretchThreads; }
  __device__ __forceinline__ bool has(int k) const { return place(k) < end; }
  __device__ __forceinline__ unsigned index(int k) const {
    uint32_t line = place(k);
    const uint32_t at = reading.length.take(line);
    return line * reading.lines.line_step + at * reading.lines.step;
  }
};

template <class T>
__global__ void __launch_bounds__(kStretchThreads)
    select_detections_forward_shortlist(const __grid_constant__ Ranking r,
                                        const __grid_constant__ Reading reading, const Work<T> threshold) {
  shortlist(r, PairStretch<T>(r, reading),
            [&](Work<T> score) { return (score > threshold) | (threshold != threshold); });
}

__global__ void __launch_bounds__(kThreads)
    select_detections_forward_gather(const __grid_constant__ SelectDetections p, unsigned blocks_per_image) {
  const int64_t image = blockIdx.x / blocks_per_image;
  const unsigned place = blockIdx.x % blocks_per_image * kThreads + threadIdx.x;
  if (place >= p.max_output) return;
  const int64_t* keep = p.out_labels + image * p.max_output;
  write_detection(p, image, place, place < p.out_counts[image] ? static_cast<int32_t>(keep[place]) : -1);
}

}  // namespace

void select_detections(const SelectDetections& p, const Queue& queue) {
  const Stream stream = queue.stream;
  const Nms pairs{p.box_dtype,  p.score_dtype,      p.boxes,         p.scores,          nullptr,
                  p.images,     p.rows * p.columns, p.iou_threshold, p.score_threshold, p.max_output,
                  p.out_labels, p.out_counts};
  const NmsScratch s = NmsScratch::allocate(pairs, true, queue);
  const ScoreLines lines = lines_of(p);
  clear(s.zeroed, stream);
  with_element_type(p.score_dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(select_detections_forward_shortlist<T>, p.images * stretches_per_image(s.ranking), kStretchThreads,
           stream, s.ranking, Reading{lines, Divisor::of(lines.length), p.score_strides[0]},
           Work<T>(p.score_threshold));
  });
  sort_lists(s.ranking, {}, stream);
  suppress_pairs(pairs, p, s.visits(), s.boards, s.overlaps, stream);
  const auto blocks_per_image = static_cast<unsigned>(ceil_div<int64_t>(p.max_output, kThreads));
  launch(select_detections_forward_gather, p.images * blocks_per_image, kThreads, stream, p,
         blocks_per_image);
}

}  // namespace roiops::cuda
