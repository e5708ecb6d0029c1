// A detector's last stage: NMS within each class over the pairs of a box and a class that score high enough.
#pragma once

#include "common/nms/nms.h"

namespace roiops {

// No size is 0. A pair is a row and a column of the scores. Its index is row * columns + column, which fits
// in 31 bits.
struct SelectDetections {
  DType box_dtype, score_dtype;
  const void *boxes, *scores;  // [images, rows, columns, 4] and [images, rows, columns]
  // Strides are in elements. Boxes that all classes share have a stride of 0 between columns. Either the
  // scores' rows or their columns have a stride of 1.
  int64_t box_strides[4], score_strides[3];
  int64_t images, rows, columns;
  double iou_threshold;
  double score_threshold;  // NaN for none
  int64_t max_output;
  void *out_boxes, *out_scores;  // [images, max_output, 4] and [images, max_output] in the input's dtypes
  int64_t *out_labels, *out_counts;
};

// An image's scores in the order of memory, as lines without gaps.
struct ScoreLines {
  uint32_t count, length;
  int64_t pitch;             // elements from one line to the next
  uint32_t line_step, step;  // what the next line, and the next score in a line, add to a pair's index
};

inline ScoreLines lines_of(const SelectDetections& p) {
  const auto rows = static_cast<uint32_t>(p.rows), columns = static_cast<uint32_t>(p.columns);
  const int64_t row_stride = p.score_strides[1], column_stride = p.score_strides[2];
  if (columns > 1 && column_stride != 1) return {columns, rows, column_stride, 1, columns};
  if (rows == 1 || row_stride == columns) return {1, rows * columns, 0, 0, 1};
  return {rows, columns, row_stride, columns, 1};
}

struct ScorePair {
  uint32_t row, column;
};

ROIOPS_INLINE ScorePair pair_at(const SelectDetections& p, uint32_t index) {
  return {index / static_cast<uint32_t>(p.columns), index % static_cast<uint32_t>(p.columns)};
}

// T is the element type of the boxes.
template <class T>
ROIOPS_INLINE Box<T> box_of(const SelectDetections& p, int64_t image, ScorePair pair) {
  const int64_t* strides = p.box_strides;
  const T* box =
      static_cast<const T*>(p.boxes) + image * strides[0] + pair.row * strides[1] + pair.column * strides[2];
  return {box[0], box[strides[3]], box[2 * strides[3]], box[3 * strides[3]]};
}

template <class T>
ROIOPS_INLINE Box<Work<T>> widen(const Box<T>& box) {
  return {widen(box.x1), widen(box.y1), widen(box.x2), widen(box.y2)};
}

ROIOPS_INLINE int bytes_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// Calls `body` with a value of some element type that is as wide as `dtype`'s.
template <class Body>
ROIOPS_INLINE void with_width_of(DType dtype, Body body) {
  bytes_of(dtype) == 8 ? body(double{}) : bytes_of(dtype) == 4 ? body(float{}) : body(uint16_t{});
}

// Copies the pair of this index to a place in the output. An index of -1 writes padding.
ROIOPS_INLINE void write_detection(const SelectDetections& p, int64_t image, int64_t place, int32_t index) {
  const int64_t slot = image * p.max_output + place, *strides = p.score_strides;
  const ScorePair pair = index < 0 ? ScorePair{} : pair_at(p, index);
  p.out_labels[slot] = pair.column;
  with_width_of(p.box_dtype, [&](auto zero) {
    using T = decltype(zero);
    static_cast<Box<T>*>(p.out_boxes)[slot] = index < 0 ? Box<T>{} : box_of<T>(p, image, pair);
  });
  with_width_of(p.score_dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t at = image * strides[0] + pair.row * strides[1] + pair.column * strides[2];
    static_cast<T*>(p.out_scores)[slot] = index < 0 ? zero : static_cast<const T*>(p.scores)[at];
  });
}

namespace cpu {
void select_detections(const SelectDetections& p, int threads);

// A pair that has passed the threshold. S is the scores' working precision.
template <class S>
struct Passed {
  RankKey<S> key;
  int32_t index;
};

// Each line is read in words of this many scores, the last of which may be short.
constexpr uint32_t kWordScores = 64;
constexpr uint32_t kScannedWords = 64;

struct Scan {
  const void* scores;  // of one image
  ScoreLines lines;
  double threshold;            // NaN for none
  uint32_t first_word, words;  // counted through all lines, and at most kScannedWords
};

// There is a kernel for each DType. It lists the pairs that pass, in the order of memory, and returns how
// many.
struct ScanKernels {
  int32_t (*of[4])(const Scan& scan, void* passed);
};
}  // namespace cpu

namespace cuda {
void select_detections(const SelectDetections& p, const Queue& queue);
}  // namespace cuda

}  // namespace roiops
