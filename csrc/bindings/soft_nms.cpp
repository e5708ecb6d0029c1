#include "common/nms/soft_nms.h"

#include "bindings/call.h"

namespace roiops::bindings {
namespace {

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

const Family family([](py::module_& module) {
  module.def("soft_nms", soft_nms, py::kw_only(), "boxes"_a, "scores"_a, "classes"_a, "gaussian"_a,
             "iou_threshold"_a, "sigma"_a, "score_threshold"_a, "keep"_a, "new_scores"_a, "count"_a);
});

}  // namespace
}  // namespace roiops::bindings
