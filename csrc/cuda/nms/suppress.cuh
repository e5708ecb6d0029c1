// Greedy suppression of sorted candidates, which `nms`, `propose` and `select_detections` share.
#pragma once

#include "common/nms/select_detections.h"
#include "cuda/launch.cuh"

namespace roiops::cuda {

// Which boxes take part, and in what order.
struct Ordering {
  // [images, count, order_step], with a box's index in the low half of each first word. Null if the boxes are
  // in order.
  const int64_t* order;
  int order_step;
  const unsigned* sizes;  // [images], the entries of `order` that count, or null if all do
  const bool* present;    // [images, count] by box, or null if all are
};

// What the blocks of one image tell each other. It starts as zeros. Each part has a cache line to itself, so
// that the blocks which poll one do not hold up the atomics on another.
struct ImageState {
  alignas(128) unsigned tickets;      // taken so far
  alignas(128) unsigned compared;     // tasks done, over all chunks
  alignas(128) uint64_t progress;     // chunks decided in the high half, and boxes kept in the low one
  alignas(128) uint32_t dropped[32];  // a bit for each candidate of the next chunk that a kept box drops
};

// The size of `overlaps` for each image.
int64_t overlap_words(int64_t count);

// These functions read no scores. There is an ImageState for each image.
void suppress(const Nms& p, const Ordering& ordering, ImageState* states, uint32_t* overlaps, Stream stream);
void suppress_rotated(const Nms& p, const Ordering& ordering, ImageState* states, uint32_t* overlaps,
                      Stream stream);
// Here the candidates are the pairs of `source`, which gives their boxes and classes.
void suppress_pairs(const Nms& p, const SelectDetections& source, const Ordering& ordering,
                    ImageState* states, uint32_t* overlaps, Stream stream);

}  // namespace roiops::cuda
