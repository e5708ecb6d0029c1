#include "common/nms/select_detections.h"

#include "bindings/call.h"

namespace roiops::bindings {
namespace {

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

const Family family([](py::module_& module) {
  module.def("select_detections", select_detections, py::kw_only(), "boxes"_a, "scores"_a, "iou_threshold"_a,
             "score_threshold"_a, "out_boxes"_a, "out_scores"_a, "labels"_a, "counts"_a);
});

}  // namespace
}  // namespace roiops::bindings
