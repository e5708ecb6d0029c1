#include <array>

#include "bindings/call.h"
#include "common/deformable/deform_conv2d.h"
#include "common/deformable/ms_deform_attn.h"

namespace roiops::bindings {
namespace deformable {

using Optional = const std::optional<Tensor>&;

// `out` is [images, queries, heads, channels]. Going backward it is the output's gradient.
void describe(Sampled& p, const Call& call, const Tensor& value, const Tensor& out, Optional grad_value,
              Element grad_element) {
  p.dtype = dtype_of(value.element);
  p.images = int(value.size(-4)), p.cells = int(value.size(-3));
  p.heads = int(value.size(-2)), p.channels = int(value.size(-1)), p.queries = out.size(-3);
  p.value = call.strided("value", value, value.element, {p.images, p.cells, p.heads, p.channels});
  p.image_stride = value.stride(-4), p.cell_stride = p.cells > 1 ? value.stride(-3) : 0;
  p.head_stride = p.heads > 1 ? value.stride(-2) : 0;
  const int64_t span = p.cell_stride * (p.cells - 1) + p.head_stride * (p.heads - 1) + p.channels;
  require(p.channels == 1 || value.stride(-1) == 1, "value", "to have adjacent channels");
  require(greater(span, int64_t{p.cells} * p.heads * p.channels) <= INT32_MAX, "value", "to be smaller");
  p.out = call.dense("out", out, value.element, {p.images, p.queries, p.heads, p.channels});
  p.grad_value = call.dense("grad_value", grad_value, grad_element, {p.images, p.cells, p.heads, p.channels});
}

PointValues point_values(const Call& call, const char* name, const Tensor& tensor, Optional grad,
                         const Tensor& value, Shape shape) {
  const bool wide = tensor.element == value.work();
  const Element element = wide ? value.work() : value.element;
  if (grad) call.will_fill(*grad);
  return {call.strided(name, tensor, element, shape), call.dense(name, grad, element, shape), wide};
}

// `levels` holds each level's height, width, first cell and points. With `shapes` only the points count.
void ms_deform_attn(const Tensor& value, const std::vector<std::array<int, 4>>& levels, Optional shapes,
                    Optional starts, const Tensor& locations, const Tensor& weights, bool discrete,
                    const Tensor& out, bool backward, Optional grad_value, Optional grad_locations,
                    Optional grad_weights) {
  const Call call(value);
  Attention p{};
  describe(p, call, value, out, grad_value, value.element);
  require(!levels.empty() && levels.size() <= kMaxAttentionLevels, "levels", "to be 1 to 32");
  require((call.on_cuda() || !shapes) && (shapes || !starts), "shapes", "on a GPU, or not at all");
  require(!grad_locations == !grad_weights, "grad_locations", "together with grad_weights");
  for (const auto& [height, width, first_cell, points] : levels) {
    const bool fits =
        height > 0 && width > 0 && first_cell >= 0 && first_cell + int64_t{height} * width <= p.cells;
    require(points >= 0 && (shapes || fits), "levels", "to lie within value");
    p.levels[p.level_count++] = {height, width, first_cell, p.points, points};
    p.points += points;
  }
  p.shapes = call.dense<int64_t>("shapes", shapes, kInt64, {p.level_count, 2});
  p.starts = call.dense<int64_t>("starts", starts, kInt64, {p.level_count});
  const auto points = [&](const char* name, const Tensor& tensor, Optional grad, int64_t count) {
    call.dense(name, tensor, tensor.element, {p.images, p.queries, p.heads, count});
    return point_values(call, name, tensor, grad, value, {p.images, p.queries, p.heads, count});
  };
  p.locations = points("locations", locations, grad_locations, 2 * int64_t{p.points});
  p.weights = points("weights", weights, grad_weights, p.points);
  p.discrete = discrete;
  if (!backward || grad_value) call.will_fill(backward ? *grad_value : out);
  call.run(
      [&](const auto& on) { backward ? ms_deform_attn_backward(p, on) : ms_deform_attn_forward(p, on); });
}

// `y` and `x` hold the fields of a ConvolutionAxis.
void deform_conv2d(const Tensor& value, const Tensor& offset, Optional mask, const std::array<int, 6>& y,
                   const std::array<int, 6>& x, int first_pixel, const Tensor& out, bool backward,
                   bool slope_at_edge, Optional grad_value, Optional grad_offset, Optional grad_mask) {
  const Call call(value);
  Convolution p{};
  describe(p, call, value, out, grad_value, value.work());
  p.y = bit_cast<ConvolutionAxis>(y), p.x = bit_cast<ConvolutionAxis>(x);
  const int64_t all_pixels = int64_t{p.y.output_size} * p.x.output_size;
  require(p.y.kernel > 0 && p.x.kernel > 0 && p.queries % p.taps() == 0, "out", "to hold whole pixels");
  require(p.y.size > 0 && int64_t{p.y.size} * p.x.size == p.cells, "value", "to hold one map");
  p.first_pixel = first_pixel, p.pixels = int(p.queries / p.taps());
  require(first_pixel >= 0 && first_pixel + p.queries / p.taps() <= all_pixels, "out", "within the output");
  require(!grad_mask == !(mask && grad_offset), "grad_mask", "together with mask and grad_offset");
  const auto pixel_values = [&](const char* name, const Tensor& tensor, Optional grad, int64_t channels) {
    const PointValues values =
        point_values(call, name, tensor, grad, value, {p.images, channels, all_pixels});
    return PixelValues{values, tensor.stride(-3), tensor.stride(-2), tensor.stride(-1)};
  };
  p.offset = pixel_values("offset", offset, grad_offset, 2 * int64_t{p.heads} * p.taps());
  if (mask) p.mask = pixel_values("mask", *mask, grad_mask, int64_t{p.heads} * p.taps());
  p.slope_at_edge = slope_at_edge, p.accumulate = first_pixel > 0;
  if (grad_value && !p.accumulate) call.will_fill(*grad_value);
  call.run([&](const auto& on) { backward ? deform_conv2d_backward(p, on) : deform_conv2d_forward(p, on); });
}

// `source` and `out` have up to four dimensions, and are taken as a batch of matrices. On a CPU `out` may
// also be one matrix whose rows lie apart.
void transposed(const Tensor& source, const Tensor& out, int rows, int columns) {
  const Call call(out);
  const auto elements = [](const Tensor& t) { return t.size(-4) * t.size(-3) * t.size(-2) * t.size(-1); };
  const auto data = [&](const char* name, const Tensor& t) {
    return call.dense(name, t, t.element, {t.size(-4), t.size(-3), t.size(-2), t.size(-1)});
  };
  const int64_t matrix = int64_t{rows} * columns;
  require(rows > 0 && columns > 0 && matrix <= INT32_MAX && elements(source) % matrix == 0, "source",
          "to hold whole matrices");
  require(source.work() == out.work() && elements(out) == elements(source), "out", "to fit source");
  const bool apart = !call.on_cuda() && elements(out) == matrix && out.size(-1) == rows &&
                     out.size(-2) == columns && out.stride(-1) == 1;
  const Transposition p{
      dtype_of(source.element),
      dtype_of(out.element),
      data("source", source),
      apart ? call.strided("out", out, out.element, {1, 1, columns, rows}) : data("out", out),
      elements(source) / matrix,
      rows,
      columns,
      apart ? out.stride(-2) : rows};
  if (p.to_stride == rows) call.will_fill(out);
  call.run([&](const auto& on) { transpose(p, on); });
}

const Family family([](py::module_& module) {
  module.attr("max_attention_levels") = kMaxAttentionLevels;
  module.def("ms_deform_attn", ms_deform_attn, py::kw_only(), "value"_a, "levels"_a, "shapes"_a, "starts"_a,
             "locations"_a, "weights"_a, "discrete"_a, "out"_a, "backward"_a = false,
             "grad_value"_a = py::none(), "grad_locations"_a = py::none(), "grad_weights"_a = py::none());
  module.def("deform_conv2d", deform_conv2d, py::kw_only(), "value"_a, "offset"_a, "mask"_a, "y"_a, "x"_a,
             "first_pixel"_a, "out"_a, "backward"_a = false, "slope_at_edge"_a = false,
             "grad_value"_a = py::none(), "grad_offset"_a = py::none(), "grad_mask"_a = py::none());
  module.def("will_fill", [](const Tensor& out) { Call(out).will_fill(out); }, py::kw_only(), "out"_a);
  module.def("transpose", transposed, py::kw_only(), "source"_a, "out"_a, "rows"_a, "columns"_a);
});

}  // namespace deformable
}  // namespace roiops::bindings
