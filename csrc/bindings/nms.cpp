// The bindings of the nms family. Each function checks its tensors, fills in the arguments and runs the op.
#include "common/nms/nms.h"
#include "bindings/call.h"
#include "common/nms/propose.h"
#include "common/nms/select_detections.h"
#include "common/nms/soft_nms.h"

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

void soft_nms(const Tensor& boxes, const Tensor& scores, const std::optional<Tensor>& classes, bool gaussian,
              double iou_threshold, double sigma, double score_threshold, const Tensor& keep,
              const Tensor& new_scores, const Tensor& count) {
  const Call call(boxes);
  SoftNms p{};
  p.dtype = dtype_of(boxes.element), p.count = scores.size(-1), p.max_output = keep.size(-1);
  p.gaussian = gaussian, p.iou_threshold = iou_threshold, p.sigma = sigma,
  p.score_threshold = score_threshold;
  p.boxes = call.dense("boxes", boxes, boxes.work(), {p.count, 4});
  p.scores = call.dense("scores", scores, boxes.work(), {p.count});
  p.classes = call.dense<int64_t>("classes", classes, kInt64, {p.count});
  p.keep = call.dense<int64_t>("keep", keep, kInt64, {p.max_output});
  p.new_scores = call.dense("new_scores", new_scores, boxes.work(), {p.max_output});
  p.kept = call.dense<int64_t>("count", count, kInt64, {1});
  call.run([&](const auto& on) { soft_nms(p, on); });
}

void select_detections(const Tensor& boxes, const Tensor& scores, double iou_threshold,
                       std::optional<double> score_threshold, const Tensor& out_boxes,
                       const Tensor& out_scores, const Tensor& labels, const Tensor& counts) {
  const Call call(scores);
  SelectDetections p{};
  p.box_dtype = dtype_of(boxes.element), p.score_dtype = dtype_of(scores.element);
  p.images = scores.size(-3), p.rows = scores.size(-2), p.columns = scores.size(-1);
  p.max_output = labels.size(-1);
  p.iou_threshold = iou_threshold, p.score_threshold = score_threshold.value_or(NAN);
  p.scores = call.strided("scores", scores, scores.element, {p.images, p.rows, p.columns});
  for (int dim = 0; dim < 3; ++dim) p.score_strides[dim] = scores.stride(dim - 3);
  require(p.rows <= (INT32_MAX - 63) / p.columns, "scores", "to be fewer");
  require(p.rows == 1 || p.columns == 1 || p.score_strides[1] == 1 || p.score_strides[2] == 1, "scores",
          "to have rows or columns without gaps");
  const bool shared = boxes.rank == 3;
  p.boxes = shared ? call.strided("boxes", boxes, boxes.element, {p.images, p.rows, 4})
                   : call.strided("boxes", boxes, boxes.element, {p.images, p.rows, p.columns, 4});
  p.box_strides[0] = boxes.stride(shared - 4), p.box_strides[1] = boxes.stride(shared - 3);
  p.box_strides[2] = shared ? 0 : boxes.stride(-2), p.box_strides[3] = boxes.stride(-1);
  p.out_boxes = call.dense("out_boxes", out_boxes, boxes.element, {p.images, p.max_output, 4});
  p.out_scores = call.dense("out_scores", out_scores, scores.element, {p.images, p.max_output});
  p.out_labels = call.dense<int64_t>("labels", labels, kInt64, {p.images, p.max_output});
  p.out_counts = call.dense<int64_t>("counts", counts, kInt64, {p.images});
  call.run([&](const auto& on) { select_detections(p, on); });
}

const Family nms_family([](py::module_& module) {
  module.def("nms", nms, py::kw_only(), "boxes"_a, "scores"_a, "classes"_a, "iou_threshold"_a,
             "score_threshold"_a, "keep"_a, "counts"_a);
  module.def("propose", propose, py::kw_only(), "anchors"_a, "scores"_a, "deltas"_a, "image_sizes"_a,
             "level_sizes"_a, "pre_nms"_a, "iou_threshold"_a, "min_size"_a, "out_boxes"_a, "out_scores"_a,
             "counts"_a);
  module.def("soft_nms", soft_nms, py::kw_only(), "boxes"_a, "scores"_a, "classes"_a, "gaussian"_a,
             "iou_threshold"_a, "sigma"_a, "score_threshold"_a, "keep"_a, "new_scores"_a, "count"_a);
  module.def("select_detections", select_detections, py::kw_only(), "boxes"_a, "scores"_a, "iou_threshold"_a,
             "score_threshold"_a, "out_boxes"_a, "out_scores"_a, "labels"_a, "counts"_a);
});

}  // namespace
}  // namespace roiops::bindings
