#include "common/boxes/box_iou_rotated.h"

#include "bindings/call.h"

namespace roiops::bindings {
namespace {

// `values` has one for each pair: it is [images, rows, columns], or a list if the boxes are paired.
RotatedIou describe_pairs(const Call& call, const Tensor& first, const Tensor& second, const Tensor& values,
                          bool paired, const std::string& over) {
  require(over == "union" || over == "first" || over == "second", "over", "to be union, first or second");
  RotatedIou p{};
  p.dtype = dtype_of(values.element);
  p.over = over == "union" ? Over::kUnion : over == "first" ? Over::kFirst : Over::kSecond;
  const int64_t images = values.size(-3), columns = values.size(-1),
                rows = paired ? columns : values.size(-2);
  p.first = call.dense("first", first, values.work(), {images, rows, 5});
  p.second = call.dense("second", second, values.work(), {images, columns, 5});
  p.images = paired ? rows : images, p.rows = paired ? 1 : rows, p.columns = paired ? 1 : columns;
  return p;
}

void box_iou_rotated(const Tensor& first, const Tensor& second, bool paired, const std::string& over,
                     const Tensor& out) {
  const Call call(out);
  RotatedIou p = describe_pairs(call, first, second, out, paired, over);
  p.out = paired ? call.dense("out", out, out.work(), {p.images})
                 : call.dense("out", out, out.work(), {p.images, p.rows, p.columns});
  call.will_fill(out);
  call.run([&](const auto& on) { box_iou_rotated(p, on); });
}

void box_iou_rotated_backward(const Tensor& first, const Tensor& second, bool paired, const std::string& over,
                              const Tensor& grad, const Tensor& out) {
  const Call call(out);
  RotatedIouGradient p{describe_pairs(call, first, second, grad, paired, over), nullptr,
                       grad.stride(paired ? -1 : -3), grad.stride(-2), grad.stride(-1)};
  p.grad = paired ? call.strided("grad", grad, grad.work(), {p.images})
                  : call.strided("grad", grad, grad.work(), {p.images, p.rows, p.columns});
  p.out = call.dense("out", out, grad.work(), {first.size(-3), first.size(-2), 5});
  call.run([&](const auto& on) { box_iou_rotated_backward(p, on); });
}

const Family family([](py::module_& module) {
  module.def("box_iou_rotated", box_iou_rotated, py::kw_only(), "first"_a, "second"_a, "paired"_a, "over"_a,
             "out"_a);
  module.def("box_iou_rotated_backward", box_iou_rotated_backward, py::kw_only(), "first"_a, "second"_a,
             "paired"_a, "over"_a, "grad"_a, "out"_a);
});

}  // namespace
}  // namespace roiops::bindings
