// The bindings of the boxes family. Each function checks its tensors, fills in the arguments and runs the op.
#include "bindings/call.h"
#include "common/boxes/anchors.h"
#include "common/boxes/box_iou.h"
#include "common/boxes/box_iou_rotated.h"
#include "common/boxes/coding.h"
#include "common/boxes/match_boxes.h"

namespace roiops::bindings {
namespace {

// `matrix` has a value for each pair.
BoxIou describe_pairs(const Call& call, const Tensor& first, const Tensor& second, const Tensor& matrix) {
  BoxIou p{};
  p.dtype = dtype_of(matrix.element);
  p.images = matrix.size(-3), p.rows = matrix.size(-2), p.columns = matrix.size(-1);
  p.first = call.dense("first", first, matrix.work(), {p.images, p.rows, 4});
  p.second = call.dense("second", second, matrix.work(), {p.images, p.columns, 4});
  return p;
}

void box_iou(const Tensor& first, const Tensor& second, const Tensor& out) {
  const Call call(out);
  BoxIou p = describe_pairs(call, first, second, out);
  p.out = call.dense("out", out, out.work(), {p.images, p.rows, p.columns});
  call.will_fill(out);
  call.run([&](const auto& on) { box_iou(p, on); });
}

void box_iou_backward(const Tensor& first, const Tensor& second, const Tensor& grad, const Tensor& out) {
  const Call call(out);
  BoxIouGradient p{describe_pairs(call, first, second, grad), nullptr, grad.stride(-3), grad.stride(-2),
                   grad.stride(-1)};
  p.grad = call.strided("grad", grad, grad.work(), {p.images, p.rows, p.columns});
  p.out = call.dense("out", out, grad.work(), {p.images, p.rows, 4});
  call.run([&](const auto& on) { box_iou_backward(p, on); });
}

void code_boxes(const Tensor& values, const Tensor& anchors, std::array<double, 4> weights, bool decode,
                const Tensor& out) {
  const Call call(out);
  const int64_t count = out.size(-3);
  BoxCoding p{};
  p.dtype = dtype_of(out.element);
  p.per_anchor = out.size(-2), p.rows = count * p.per_anchor;
  p.weights = {weights[0], weights[1], weights[2], weights[3]};
  p.in = call.dense("values", values, out.work(), {count, p.per_anchor, 4});
  p.anchors = call.dense("anchors", anchors, out.work(), {count, 4});
  p.out = call.dense("out", out, out.work(), {count, p.per_anchor, 4});
  call.run([&](const auto& on) { decode ? decode_boxes(p, on) : encode_boxes(p, on); });
}

void match_boxes(const Tensor& boxes, const Tensor& truth, double low, double high,
                 const std::optional<Tensor>& truth_best, const Tensor& out,
                 const std::optional<Tensor>& overlaps) {
  const Call call(out);
  MatchBoxes p{};
  p.dtype = dtype_of(boxes.element);
  p.count = boxes.size(-2), p.truth_count = truth.size(-2), p.low = low, p.high = high;
  p.boxes = call.dense("boxes", boxes, boxes.work(), {p.count, 4});
  p.truth = call.dense("truth", truth, boxes.work(), {p.truth_count, 4});
  p.truth_best = call.dense("truth_best", truth_best, boxes.work(), {p.truth_count});
  p.out = call.dense<int64_t>("out", out, kInt64, {p.count});
  p.overlaps = call.dense("overlaps", overlaps, boxes.work(), {p.count});
  call.run([&](const auto& on) { match_boxes(p, on); });
}

void grid_anchors(const Tensor& base, int64_t rows, int64_t columns, float stride_y, float stride_x,
                  float offset, const Tensor& out) {
  const Call call(out);
  require(rows > 0 && columns > 0, "rows and columns", "above 0");
  AnchorGrid p{};
  p.base_count = base.size(-2), p.rows = rows, p.columns = columns;
  p.stride_y = stride_y, p.stride_x = stride_x, p.offset = offset;
  p.base = call.dense<Box<float>>("base", base, kFloat32, {p.base_count, 4});
  p.out = call.dense<Box<float>>("out", out, kFloat32, {rows * columns * p.base_count, 4});
  call.run([&](const auto& on) { grid_anchors(p, on); });
}

// `values` has one for each pair: it is [images, rows, columns], or a list if the boxes are paired.
RotatedIou describe_rotated_pairs(const Call& call, const Tensor& first, const Tensor& second,
                                  const Tensor& values, bool paired, const std::string& over) {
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
  RotatedIou p = describe_rotated_pairs(call, first, second, out, paired, over);
  p.out = paired ? call.dense("out", out, out.work(), {p.images})
                 : call.dense("out", out, out.work(), {p.images, p.rows, p.columns});
  call.will_fill(out);
  call.run([&](const auto& on) { box_iou_rotated(p, on); });
}

void box_iou_rotated_backward(const Tensor& first, const Tensor& second, bool paired, const std::string& over,
                              const Tensor& grad, const Tensor& out) {
  const Call call(out);
  RotatedIouGradient p{describe_rotated_pairs(call, first, second, grad, paired, over), nullptr,
                       grad.stride(paired ? -1 : -3), grad.stride(-2), grad.stride(-1)};
  p.grad = paired ? call.strided("grad", grad, grad.work(), {p.images})
                  : call.strided("grad", grad, grad.work(), {p.images, p.rows, p.columns});
  p.out = call.dense("out", out, grad.work(), {first.size(-3), first.size(-2), 5});
  call.run([&](const auto& on) { box_iou_rotated_backward(p, on); });
}

const Family boxes_family([](py::module_& module) {
  module.def("box_iou", box_iou, py::kw_only(), "first"_a, "second"_a, "out"_a);
  module.def("box_iou_backward", box_iou_backward, py::kw_only(), "first"_a, "second"_a, "grad"_a, "out"_a);
  module.def("code_boxes", code_boxes, py::kw_only(), "values"_a, "anchors"_a, "weights"_a, "decode"_a,
             "out"_a);
  module.def("match_boxes", match_boxes, py::kw_only(), "boxes"_a, "truth"_a, "low"_a, "high"_a,
             "truth_best"_a, "out"_a, "overlaps"_a);
  module.def("grid_anchors", grid_anchors, py::kw_only(), "base"_a, "rows"_a, "columns"_a, "stride_y"_a,
             "stride_x"_a, "offset"_a, "out"_a);
  module.def("box_iou_rotated", box_iou_rotated, py::kw_only(), "first"_a, "second"_a, "paired"_a, "over"_a,
             "out"_a);
  module.def("box_iou_rotated_backward", box_iou_rotated_backward, py::kw_only(), "first"_a, "second"_a,
             "paired"_a, "over"_a, "grad"_a, "out"_a);
});

}  // namespace
}  // namespace roiops::bindings
