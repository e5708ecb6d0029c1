#include "bindings/call.h"
#include "common/losses/focal_loss.h"

namespace roiops::bindings {
namespace losses {

void focal_loss(const Tensor& logits, const Tensor& labels, const std::optional<Tensor>& weights,
                double gamma, double alpha, bool derivative, const Tensor& out) {
  const Call call(logits);
  require(logits.size(-1) <= kMaxFocalClasses, "logits", "to have fewer classes");
  FocalLoss p{};
  p.dtype = dtype_of(logits.element), p.rows = logits.size(-2), p.classes = int(logits.size(-1));
  p.logits = call.dense("logits", logits, logits.element, {p.rows, p.classes});
  p.labels = call.dense<int64_t>("labels", labels, kInt64, {p.rows});
  if (weights) {
    p.wide_weights = weights->element == logits.work(), p.weight_count = weights->size(-1);
    p.weights =
        call.dense("weights", weights, p.wide_weights ? logits.work() : logits.element, {p.weight_count});
  }
  p.gamma = gamma, p.alpha = alpha, p.derivative = derivative;
  p.out = call.dense("out", out, logits.element, {p.rows, p.classes});
  call.will_fill(out);
  call.run([&](const auto& on) { sigmoid_focal_loss(p, on); });
}

const Family family([](py::module_& module) {
  module.attr("max_focal_classes") = kMaxFocalClasses;
  module.def("sigmoid_focal_loss", focal_loss, py::kw_only(), "logits"_a, "labels"_a, "weights"_a, "gamma"_a,
             "alpha"_a, "derivative"_a, "out"_a);
});

}  // namespace losses
}  // namespace roiops::bindings
