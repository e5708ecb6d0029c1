// The first kernel lists the (box, class) pairs whose scores pass. It reads the scores once, in the order of
// memory, in any dtype and layout. NMS's own kernels then sort and suppress the pairs, and fetch each box
// from where it lies. They list the kept pairs in the output's labels, and the last kernel replaces those as
// it gathers the output. A call takes 5 launches for up to 256 scores in each image, and one more for each
// 16-fold growth.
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

// A segment of an image's scores, counted through its lines.
template <class T>
struct PairSegment {
  static constexpr int level = 0;
  const Reading& reading;
  int64_t image, list;
  unsigned first, end;
  Work<T> scores[kScoresPerThread];

  __device__ __forceinline__ PairSegment(const Ranking& r, const Reading& reading)
      : reading(reading), end(r.bounds[1]) {
    const unsigned segments = ceil_div(end, kSegment);
    image = list = blockIdx.x / segments;
    first = blockIdx.x % segments * kSegment + threadIdx.x;
    const T* all = static_cast<const T*>(r.scores) + image * reading.image_stride;
    T values[kScoresPerThread];
    each<kScoresPerThread>([&](int k) {
      uint32_t line = lesser(place(k), end - 1);
      const uint32_t at = reading.length.divmod(line);
      values[k] = load(all + (line * reading.lines.pitch + at));
    });
    each<kScoresPerThread>([&](int k) { scores[k] = widen(values[k]); });
  }

  __device__ __forceinline__ unsigned place(int k) const { return first + k * kSegmentThreads; }
  __device__ __forceinline__ bool has(int k) const { return place(k) < end; }
  __device__ __forceinline__ unsigned index(int k) const {
    uint32_t line = place(k);
    const uint32_t at = reading.length.divmod(line);
    return line * reading.lines.line_step + at * reading.lines.step;
  }
};

template <class T>
__global__ void __launch_bounds__(kSegmentThreads)
    select_detections_forward_shortlist(const __grid_constant__ Ranking r,
                                        const __grid_constant__ Reading reading, const Work<T> threshold) {
  shortlist(r, PairSegment<T>(r, reading),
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
    launch(select_detections_forward_shortlist<T>, p.images * segments_per_image(s.ranking), kSegmentThreads,
           stream, s.ranking, Reading{lines, Divisor::of(lines.length), p.score_strides[0]},
           Work<T>(p.score_threshold));
  });
  sort_lists(s.ranking, {}, stream);
  suppress_pairs(pairs, p, s.ordering(), s.states, s.overlaps, stream);
  const auto blocks_per_image = static_cast<unsigned>(ceil_div<int64_t>(p.max_output, kThreads));
  launch(select_detections_forward_gather, p.images * blocks_per_image, kThreads, stream, p,
         blocks_per_image);
}

}  // namespace roiops::cuda
