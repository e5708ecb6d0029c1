#include "common/pooling/paste_masks.h"

#include "bindings/call.h"

namespace roiops::bindings {
namespace {

void paste_masks(const Tensor& masks, const Tensor& boxes, const Tensor& out) {
  const Call call(masks);
  require(masks.size(-1) <= 1 << 14 && greater(out.size(-2), out.size(-1)) <= 1 << 24, "masks and out",
          "to have shorter sides");
  PasteMasks p{};
  p.dtype = dtype_of(masks.element), p.box_dtype = dtype_of(boxes.element);
  p.count = boxes.size(-2), p.side = masks.size(-1), p.height = out.size(-2), p.width = out.size(-1);
  p.masks = call.dense("masks", masks, masks.element, {p.count, 1, p.side, p.side});
  p.boxes = call.dense("boxes", boxes, boxes.work(), {p.count, 4});
  p.out = call.dense("out", out, masks.element, {p.count, 1, p.height, p.width});
  call.will_fill(out);
  call.run([&](const auto& on) { paste_masks(p, on); });
}

const Family family([](py::module_& module) {
  module.def("paste_masks", paste_masks, py::kw_only(), "masks"_a, "boxes"_a, "out"_a);
});

}  // namespace
}  // namespace roiops::bindings
