// The bindings of the pooling family. Each function checks its tensors, fills in the arguments and runs the
// op.
#include "bindings/call.h"
#include "common/pooling/paste_masks.h"
#include "common/pooling/ps_roi.h"
#include "common/pooling/roi_align.h"
#include "common/pooling/roi_align_rotated.h"
#include "common/pooling/roi_pool.h"

namespace roiops::bindings {
namespace {

using Levels = const std::vector<Tensor>&;
using Numbers = const std::vector<double>&;

enum class Kind { kUpright, kRotated, kPositionSensitive };

// Going backward, `levels` take the gradient and `pooled` is the output's.
Pooling describe(const Call& call, Levels levels, Numbers scales, Numbers min_areas, const Tensor& rois,
                 const Tensor& pooled, bool backward, Kind kind = Kind::kUpright) {
  const size_t count = levels.size();
  require(count > 0 && count <= kMaxLevels && scales.size() == count && min_areas.size() == count, "levels",
          "to be 1 to 8, each with a scale and a least area");
  Pooling p{};
  p.dtype = dtype_of(pooled.element);
  p.images = int(levels[0].size(-4)), p.channels = int(pooled.size(-3)), p.roi_count = pooled.size(-4);
  p.bins_y = int(pooled.size(-2)), p.bins_x = int(pooled.size(-1));
  p.levels_given = min_areas[0] < 0;
  p.roi_columns = kind == Kind::kRotated ? 6 : 5;
  require(kind != Kind::kPositionSensitive || count == 1, "levels", "to be one map");
  const int64_t channels = kind == Kind::kPositionSensitive ? ps_channels(p) : p.channels;
  p.rois = call.dense("rois", rois, pooled.work(), {p.roi_count, p.roi_columns});
  p.pooled = call.dense("pooled", pooled, pooled.element, {p.roi_count, p.channels, p.bins_y, p.bins_x});
  uint32_t first_cell = 0;
  for (size_t i = 0; i < count; ++i) {
    const Tensor& level = levels[i];
    const int height = int(level.size(-2)), width = int(level.size(-1));
    void* data = call.strided("levels", level, pooled.element, {p.images, channels, height, width});
    require(!call.on_cuda() || height == 1 || level.stride(-2) == width * level.stride(-1), "levels",
            "to have one step from each cell to the next");
    p.levels[p.level_count++] = {
        data,  level.stride(-4), level.stride(-3), level.stride(-2), level.stride(-1), height,
        width, scales[i],        min_areas[i],     first_cell};
    first_cell += uint32_t(height) * uint32_t(width);
    if (backward) call.will_fill(level);
  }
  if (!backward) call.will_fill(pooled);
  return p;
}

void roi_pool(Levels levels, Numbers scales, Numbers min_areas, const Tensor& rois, const Tensor& pooled,
              bool backward, const std::optional<Tensor>& argmax) {
  const Call call(pooled);
  const Pooling p = describe(call, levels, scales, min_areas, rois, pooled, backward);
  require(argmax || !backward, "argmax", "for the backward pass");
  const bool narrow = argmax && argmax->element == kInt16;
  const Argmax winners{
      call.dense("argmax", argmax, narrow ? kInt16 : kInt32, {p.roi_count, p.channels, p.bins_y, p.bins_x}),
      narrow};
  if (argmax && !backward) call.will_fill(*argmax);
  call.run([&](const auto& on) {
    backward ? roi_pool_backward(p, winners, on) : roi_pool_forward(p, winners, on);
  });
}

void roi_align(Levels levels, Numbers scales, Numbers min_areas, const Tensor& rois, const Tensor& pooled,
               bool backward, int sampling_ratio, bool aligned) {
  const Call call(pooled);
  const Pooling p = describe(call, levels, scales, min_areas, rois, pooled, backward);
  const Sampling how{sampling_ratio, aligned};
  call.run(
      [&](const auto& on) { backward ? roi_align_backward(p, how, on) : roi_align_forward(p, how, on); });
}

void roi_align_rotated(Levels levels, Numbers scales, Numbers min_areas, const Tensor& rois,
                       const Tensor& pooled, bool backward, int ratio) {
  const Call call(pooled);
  const Pooling p = describe(call, levels, scales, min_areas, rois, pooled, backward, Kind::kRotated);
  call.run([&](const auto& on) {
    backward ? roi_align_rotated_backward(p, ratio, on) : roi_align_rotated_forward(p, ratio, on);
  });
}

void ps_roi_align(Levels levels, Numbers scales, Numbers min_areas, const Tensor& rois, const Tensor& pooled,
                  bool backward, int ratio) {
  const Call call(pooled);
  const Pooling p =
      describe(call, levels, scales, min_areas, rois, pooled, backward, Kind::kPositionSensitive);
  call.run([&](const auto& on) {
    backward ? ps_roi_align_backward(p, ratio, on) : ps_roi_align_forward(p, ratio, on);
  });
}

void ps_roi_pool(Levels levels, Numbers scales, Numbers min_areas, const Tensor& rois, const Tensor& pooled,
                 bool backward) {
  const Call call(pooled);
  const Pooling p =
      describe(call, levels, scales, min_areas, rois, pooled, backward, Kind::kPositionSensitive);
  call.run([&](const auto& on) { backward ? ps_roi_pool_backward(p, on) : ps_roi_pool_forward(p, on); });
}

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

const Family pooling_family([](py::module_& module) {
  const auto define = [&](const char* name, auto function, auto... options) {
    module.def(name, function, py::kw_only(), "levels"_a, "scales"_a, "min_areas"_a, "rois"_a, "pooled"_a,
               "backward"_a, options...);
  };
  define("roi_pool", roi_pool, "argmax"_a);
  define("roi_align", roi_align, "sampling_ratio"_a, "aligned"_a);
  define("roi_align_rotated", roi_align_rotated, "sampling_ratio"_a);
  define("ps_roi_align", ps_roi_align, "sampling_ratio"_a);
  define("ps_roi_pool", ps_roi_pool);
  module.def("paste_masks", paste_masks, py::kw_only(), "masks"_a, "boxes"_a, "out"_a);
});

}  // namespace
}  // namespace roiops::bindings
