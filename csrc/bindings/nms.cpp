#include "common/nms/nms.h"

#include "bindings/call.h"
#include "common/nms/propose.h"

namespace roiops::bindings {
namespace {

// Rows of five are rotated boxes.
void nms(const Tensor& boxes, const Tensor& scores, const std::optional<Tensor>& classes,
         double iou_threshold, std::optional<double> score_threshold, const Tensor& keep,
         const Tensor& counts) {
  const Call call(boxes);
  const bool rotated = boxes.size(-1) == 5;
  Nms p{};
  p.box_dtype = dtype_of(boxes.element), p.score_dtype = dtype_of(scores.element);
  p.images = scores.size(-2), p.count = scores.size(-1), p.max_output = keep.size(-1);
  p.iou_threshold = iou_threshold, p.score_threshold = score_threshold.value_or(NAN);
  p.boxes = call.dense("boxes", boxes, boxes.work(), {p.images, p.count, rotated ? 5 : 4});
  p.scores = call.dense("scores", scores, scores.work(), {p.images, p.count});
  p.classes = call.dense<int64_t>("classes", classes, kInt64, {p.images, p.count});
  p.keep = call.dense<int64_t>("keep", keep, kInt64, {p.images, p.max_output});
  p.kept = call.dense<int64_t>("counts", counts, kInt64, {p.images});
  call.run([&](const auto& on) { rotated ? nms_rotated(p, on) : nms(p, on); });
}

void propose(const Tensor& anchors, const Tensor& scores, const Tensor& deltas, const Tensor& image_sizes,
             const std::vector<int64_t>& level_sizes, int64_t pre_nms, double iou_threshold, double min_size,
             const Tensor& out_boxes, const Tensor& out_scores, const Tensor& counts) {
  const Call call(scores);
  require(level_sizes.size() <= kMaxLevels && pre_nms > 0, "level_sizes",
          "to be at most 8, and pre_nms above 0");
  Propose p{};
  for (int64_t size : level_sizes) {
    require(size >= 0, "level_sizes", "not to be negative");
    p.level_ends[p.level_count++] = p.count += size;
    p.candidates += lesser(size, pre_nms);
  }
  p.box_dtype = dtype_of(anchors.element), p.score_dtype = dtype_of(scores.element);
  p.images = scores.size(-2), p.pre_nms = pre_nms, p.post_nms = out_scores.size(-1);
  p.iou_threshold = iou_threshold, p.min_size = min_size;
  p.anchors = call.dense("anchors", anchors, anchors.work(), {p.count, 4});
  p.scores = call.dense("scores", scores, scores.work(), {p.images, p.count});
  p.deltas = call.dense("deltas", deltas, anchors.work(), {p.images, p.count, 4});
  p.image_sizes = call.dense("image_sizes", image_sizes, anchors.work(), {p.images, 2});
  p.out_boxes = call.dense("out_boxes", out_boxes, anchors.work(), {p.images, p.post_nms, 4});
  p.out_scores = call.dense("out_scores", out_scores, scores.work(), {p.images, p.post_nms});
  p.out_counts = call.dense<int64_t>("counts", counts, kInt64, {p.images});
  call.run([&](const auto& on) { propose(p, on); });
}

const Family family([](py::module_& module) {
  module.def("nms", nms, py::kw_only(), "boxes"_a, "scores"_a, "classes"_a, "iou_threshold"_a,
             "score_threshold"_a, "keep"_a, "counts"_a);
  module.def("propose", propose, py::kw_only(), "anchors"_a, "scores"_a, "deltas"_a, "image_sizes"_a,
             "level_sizes"_a, "pre_nms"_a, "iou_threshold"_a, "min_size"_a, "out_boxes"_a, "out_scores"_a,
             "counts"_a);
});

}  // namespace
}  // namespace roiops::bindings
