// Runs every CPU entry point on seeded inputs: `every_op write|compare FILE [DTYPE...]`.
//
// Compilers evaluate a call's arguments in different orders, so no call takes two random draws.
#include <algorithm>
#include <limits>
#include <random>

#include "common/boxes/anchors.h"
#include "common/boxes/box_iou.h"
#include "common/boxes/box_iou_rotated.h"
#include "common/boxes/coding.h"
#include "common/boxes/match_boxes.h"
#include "common/deformable/deform_conv2d.h"
#include "common/deformable/ms_deform_attn.h"
#include "common/losses/focal_loss.h"
#include "common/nms/nms.h"
#include "common/nms/propose.h"
#include "common/nms/select_detections.h"
#include "common/nms/soft_nms.h"
#include "common/pooling/paste_masks.h"
#include "common/pooling/ps_roi.h"
#include "common/pooling/roi_align.h"
#include "common/pooling/roi_align_rotated.h"
#include "common/pooling/roi_pool.h"
#include "results.h"

namespace roiops {
namespace {

const std::vector<std::string> kTypeNames = {"float16", "bfloat16", "float32", "float64"};  // as in DType

std::mt19937 generator;

int below(int count) { return generator() % count; }
double uniform(double low, double high) { return low + (high - low) * (generator() * 0x1p-32); }

// Now and then a value that processors round, compare or convert to an integer in their own ways.
double spoiled(double value, int one_in) {
  constexpr double kHard[] = {NAN, INFINITY, -INFINITY, 0.0, -0.0, 1e-6, 1e-40, 7e4, 3e9, -3e9, 1e30, -1e30};
  return one_in && below(one_in) == 0 ? kHard[below(std::size(kHard))] : value;
}

// A quarter of them are whole, and so tie.
template <class T>
std::vector<T> values(int64_t count, int one_in) {
  std::vector<T> out(count);
  for (T& each : out) {
    const double value = uniform(-2, 2);
    each = narrow<T>(spoiled(below(4) ? value : floor(value), one_in));
  }
  return out;
}

// Rows of four, or of five that start with one of `images`.
template <class W>
std::vector<W> boxes(int64_t count, double field, double side, int one_in, int images = 0) {
  std::vector<W> out;
  while (count--) {
    if (images) out.push_back(below(images));
    const double x = uniform(-side / 2, field), y = uniform(-side / 2, field);
    const bool halves = below(3) == 0;
    for (double value : {x, y, x + uniform(-side / 20, side), y + uniform(-side / 20, side)})
      out.push_back(spoiled(halves ? floor(2 * value) / 2 : value, one_in));
  }
  return out;
}

// The same boxes by their centres and sides, rotated. Some are too thin for floats to serve.
template <class W>
std::vector<W> rotated_boxes(int64_t count, double field, double side, int one_in, int images = 0) {
  const std::vector<W> upright = boxes<W>(count, field, side, one_in, images);
  std::vector<W> out;
  for (const W* row = upright.data(); count--; row += 4) {
    if (images) out.push_back(*row++);
    const W thinning = below(8) ? 1 : 300;
    const W degrees = spoiled(below(4) ? uniform(-400, 400) : 45.0 * below(9), one_in);
    out.insert(out.end(), {row[0], row[1], row[2] - row[0], (row[3] - row[1]) / thinning, degrees});
  }
  return out;
}

// An output that shows any element left unwritten.
template <class T>
std::vector<T> unwritten(int64_t count) {
  std::vector<T> out(count);
  memset(out.data(), 0x55, count * sizeof(T));
  return out;
}

struct Run {
  Results& results;
  DType dtype;
  int threads;

  template <class T>
  void add(const std::string& name, const std::vector<T>& out, double tolerance = 0) const {
    // Two processors would agree about a call that was given no work.
    if (memcmp(out.data(), unwritten<T>(out.size()).data(), out.size() * sizeof(T)) == 0)
      throw std::runtime_error(name + " wrote nothing");
    results.add(name + ", " + kTypeNames[int(dtype)] + ", threads " + std::to_string(threads), out,
                tolerance);
  }
};

struct PoolingCase {
  const char* name;
  int levels, images, channels, height, width, rois, side, bins_y, bins_x;
};

constexpr PoolingCase kPoolingCases[] = {
    {"one RoI", 1, 1, 3, 7, 7, 1, 6, 2, 2},
    {"one channel", 1, 2, 1, 33, 47, 900, 20, 1, 1},
    {"few channels", 1, 1, 3, 41, 37, 30, 30, 13, 17},
    {"many channels", 1, 2, 37, 19, 23, 90, 20, 7, 7},
    {"a large map", 1, 1, 18, 259, 257, 25, 9, 3, 5},
    {"a pyramid", 3, 2, 21, 45, 38, 70, 30, 4, 3},
};

enum class Layout { kContiguous, kChannelLast, kStrided };

// Lays the levels out one after the other in a new buffer.
template <class T>
std::vector<T> with_levels(Pooling& p, const PoolingCase& c, Layout layout) {
  const int64_t channels = c.channels, step = layout == Layout::kStrided ? 2 : 1;
  uint32_t cells = 0;
  for (int i = 0; i < c.levels; ++i) {
    const int height = c.height >> i, width = c.width >> i;
    const bool last = layout == Layout::kChannelLast;
    const int64_t across = last ? channels : step, plane = step * height * width;
    p.levels[i] = {nullptr, channels * plane, last ? 1 : plane, across * width, across, height,
                   width,   1.0 / (1 << i),   40.0 * i * i,     cells};
    cells += height * width;
  }
  const int64_t per_cell = c.images * channels * step;
  std::vector<T> data = unwritten<T>(cells * per_cell);
  for (int i = 0; i < c.levels; ++i) p.levels[i].data = &data[p.levels[i].first_cell * per_cell];
  return data;
}

template <class T>
void pooling(const Run& run, const PoolingCase& c, Layout layout, int one_in) {
  const char* layouts[] = {"contiguous", "channel-last", "strided"};
  const std::string name = std::string(" of ") + c.name + ", " + layouts[int(layout)];
  const int64_t size = int64_t{c.rois} * c.channels * c.bins_y * c.bins_x;
  const auto rois = boxes<Work<T>>(c.rois, c.width, c.side, one_in / 5, c.images);
  Pooling p{};
  p.level_count = c.levels, p.dtype = run.dtype, p.images = c.images, p.channels = c.channels;
  p.rois = rois.data(), p.roi_count = c.rois, p.bins_y = c.bins_y, p.bins_x = c.bins_x;
  std::vector<T> features = with_levels<T>(p, c, layout), grad = values<T>(size, 10 * one_in);
  const std::vector<T> some = values<T>(4099, one_in);
  for (size_t i = 0; i < features.size(); ++i) features[i] = some[i % some.size()];

  const auto forward = [&](const std::string& op, auto kernel, auto options) {
    auto out = unwritten<T>(size);
    p.pooled = out.data();
    kernel(p, options, run.threads);
    run.add(op + name, out);
  };
  const auto backward = [&](const std::string& op, auto kernel, auto options) {
    if (layout == Layout::kStrided) return;
    Pooling back = p;
    back.pooled = grad.data();
    const std::vector<T> out = with_levels<T>(back, c, layout);
    kernel(back, options, run.threads);
    run.add(op + name, out);
  };
  forward("roi_pool", cpu::roi_pool_forward, Argmax{nullptr, false});
  for (bool narrow : {false, true}) {
    if (narrow && c.height * c.width >= 1 << 16) continue;
    auto argmax = unwritten<uint16_t>(narrow ? size : 2 * size);
    forward("roi_pool with argmax", cpu::roi_pool_forward, Argmax{argmax.data(), narrow});
    run.add("argmax" + name, argmax);
    backward("roi_pool backward", cpu::roi_pool_backward, Argmax{argmax.data(), narrow});
  }
  for (Sampling sampling : {Sampling{0, true}, Sampling{2, false}, Sampling{3, true}}) {
    forward("roi_align", cpu::roi_align_forward, sampling);
    backward("roi_align backward", cpu::roi_align_backward, sampling);
  }
  const auto rotated = rotated_boxes<Work<T>>(c.rois, c.width, c.side, one_in / 5, c.images);
  p.rois = rotated.data(), p.roi_columns = 6;
  for (int ratio : {0, 2}) {
    forward("roi_align_rotated", cpu::roi_align_rotated_forward, ratio);
    backward("roi_align_rotated backward", cpu::roi_align_rotated_backward, ratio);
  }
  // Position-sensitive pooling reads the first channels of the first level.
  p.rois = rois.data(), p.roi_columns = 5, p.level_count = 1;
  p.bins_y = lesser(c.channels, 3), p.bins_x = 1, p.channels = c.channels / p.bins_y;
  forward("ps_roi_align", cpu::ps_roi_align_forward, 2);
  forward("ps_roi_pool", [](const Pooling& p, int, int threads) { cpu::ps_roi_pool_forward(p, threads); }, 0);
  if (c.levels > 1 || c.channels % p.bins_y) return;
  backward("ps_roi_align backward", cpu::ps_roi_align_backward, 0);
  backward(
      "ps_roi_pool backward",
      [](const Pooling& p, int, int threads) { cpu::ps_roi_pool_backward(p, threads); }, 0);
}

template <class W>
void nms(const Run& run, int64_t images, int64_t count, double threshold, int class_count, int64_t most) {
  const auto in = boxes<W>(images * count, 8 * sqrt(count), 40, 2000);
  const auto scores = values<W>(images * count, 100);
  std::vector<int64_t> classes(images * count), keep(images * most, -1);
  auto kept = unwritten<int64_t>(images);
  for (int64_t& each : classes) each = below(class_count) - 2;
  Nms p{};
  p.box_dtype = p.score_dtype = run.dtype, p.boxes = in.data(), p.scores = scores.data();
  p.classes = class_count > 1 ? classes.data() : nullptr, p.images = images, p.count = count;
  p.iou_threshold = threshold, p.score_threshold = images > 1 ? -1 : NAN, p.max_output = most;
  p.keep = keep.data(), p.kept = kept.data();
  cpu::nms(p, run.threads);
  run.add("nms of " + std::to_string(count), keep);
  run.add("nms counts of " + std::to_string(count), kept);
  const auto rotated = rotated_boxes<W>(images * count, 8 * sqrt(count), 40, 2000);
  p.boxes = rotated.data();
  cpu::nms_rotated(p, run.threads);
  run.add("nms_rotated of " + std::to_string(count), keep);
  auto new_scores = unwritten<W>(most);
  for (bool gaussian : {false, true}) {
    cpu::soft_nms({run.dtype, in.data(), scores.data(), p.classes, count, most, gaussian, threshold, 0.5,
                   -INFINITY, keep.data(), new_scores.data(), kept.data()},
                  run.threads);
    run.add("soft_nms of " + std::to_string(count), keep);
    run.add("soft_nms scores of " + std::to_string(count), new_scores);
  }
}

// The C library's exp and log may differ in the last bit, here in coordinates of up to a few thousand.
template <class W>
constexpr double kLibraryError = 4096 * std::numeric_limits<W>::epsilon();

template <class W>
void propose(const Run& run) {
  constexpr int64_t kImages = 3, kCount = 5003, kPreNms = 601, kPostNms = 901;
  const auto anchors = boxes<W>(kCount, 200, 60, 2000), scores = values<W>(kImages * kCount, 100);
  const auto deltas = values<W>(kImages * kCount * 4, 0);
  const W sizes[] = {200, 190, 151, 203, 97, 99};
  auto out = unwritten<W>(kImages * kPostNms * 4), out_scores = unwritten<W>(kImages * kPostNms);
  auto counts = unwritten<int64_t>(kImages);
  Propose p{};
  p.box_dtype = p.score_dtype = run.dtype, p.images = kImages, p.count = kCount, p.image_sizes = sizes;
  p.anchors = anchors.data(), p.scores = scores.data(), p.deltas = deltas.data();
  p.level_count = 2, p.level_ends[0] = kCount - 300, p.level_ends[1] = kCount, p.candidates = kPreNms + 300;
  p.pre_nms = kPreNms, p.post_nms = kPostNms, p.iou_threshold = 0.4, p.min_size = 1;
  p.out_boxes = out.data(), p.out_scores = out_scores.data(), p.out_counts = counts.data();
  cpu::propose(p, run.threads);
  run.add("propose boxes", out, kLibraryError<W>);
  run.add("propose scores", out_scores);
  run.add("propose counts", counts);
}

template <class W>
void overlaps(const Run& run, int64_t rows, int64_t columns) {
  const auto first = boxes<W>(rows, 100, 60, 200), second = boxes<W>(columns, 100, 60, 200);
  auto out = unwritten<W>(rows * columns);
  BoxIou iou{};
  iou.dtype = run.dtype, iou.first = first.data(), iou.second = second.data();
  iou.images = 1, iou.rows = rows, iou.columns = columns, iou.out = out.data();
  cpu::box_iou(iou, run.threads);
  run.add("box_iou", out);
  const auto grad = values<W>(rows * columns, 0);
  auto moves = unwritten<W>(rows * 4);
  iou.out = moves.data();
  cpu::box_iou_backward({iou, grad.data(), rows * columns, columns, 1}, run.threads);
  run.add("box_iou backward", moves);
  for (bool keep_best : {false, true}) {
    std::vector<W> best(columns);
    auto matches = unwritten<int64_t>(rows);
    MatchBoxes p{};
    p.dtype = run.dtype, p.boxes = first.data(), p.truth = second.data(), p.count = rows;
    p.truth_count = columns, p.low = 0.3, p.high = 0.7, p.out = matches.data();
    p.truth_best = keep_best ? best.data() : nullptr;
    cpu::match_boxes(p, run.threads);
    run.add("match_boxes", matches);
  }
}

template <class W>
void rotated_overlaps(const Run& run, int64_t rows, int64_t columns) {
  const auto first = rotated_boxes<W>(rows, 100, 60, 200), second = rotated_boxes<W>(columns, 100, 60, 200);
  auto out = unwritten<W>(rows * columns), moves = unwritten<W>(rows * 5);
  RotatedIou p{run.dtype, first.data(), second.data(), 1, rows, columns, Over::kUnion, out.data()};
  cpu::box_iou_rotated(p, run.threads);
  run.add("box_iou_rotated", out);
  const auto grad = values<W>(rows * columns, 0);
  p.out = moves.data();
  cpu::box_iou_rotated_backward({p, grad.data(), rows * columns, columns, 1}, run.threads);
  run.add("box_iou_rotated backward", moves);
}

template <class W>
void coding(const Run& run) {
  constexpr int64_t kAnchors = 3001, kEach = 3, kRows = kAnchors * kEach;
  const auto anchors = boxes<W>(kAnchors, 100, 60, 0), in = boxes<W>(kRows, 100, 60, 200);
  const auto deltas = values<W>(4 * kRows, 200);
  auto out = unwritten<W>(4 * kRows);
  BoxCoding p{};
  p.dtype = run.dtype, p.in = in.data(), p.anchors = anchors.data(), p.rows = kRows, p.per_anchor = kEach;
  p.weights = {10, 10, 5, 5}, p.out = out.data();
  cpu::encode_boxes(p, run.threads);
  run.add("encode_boxes", out, kLibraryError<W>);
  p.in = deltas.data();
  cpu::decode_boxes(p, run.threads);
  run.add("decode_boxes", out, kLibraryError<W>);
}

// The scores lie in rows with a gap after each, and then the same memory is read as columns.
template <class T>
void select_detections(const Run& run, int64_t rows, int64_t columns, int64_t most) {
  constexpr int64_t kImages = 2;
  const auto in = boxes<Work<T>>(kImages * rows, 8 * sqrt(rows), 40, 2000);
  const auto scores = values<T>(kImages * rows * (columns + 1), 100);
  auto out = unwritten<Work<T>>(kImages * most * 4);
  auto out_scores = unwritten<T>(kImages * most);
  auto labels = unwritten<int64_t>(kImages * most), counts = unwritten<int64_t>(kImages);
  SelectDetections p{};
  p.box_dtype = std::is_same_v<T, double> ? DType::kFloat64 : DType::kFloat32, p.score_dtype = run.dtype;
  p.boxes = in.data(), p.scores = scores.data(), p.images = kImages, p.rows = rows, p.columns = columns;
  p.box_strides[0] = 4 * rows, p.box_strides[1] = 4, p.box_strides[3] = 1;
  p.iou_threshold = 0.3, p.score_threshold = 1.5, p.max_output = most;
  p.out_boxes = out.data(), p.out_scores = out_scores.data();
  p.out_labels = labels.data(), p.out_counts = counts.data();
  for (bool transposed : {false, true}) {
    p.score_strides[0] = rows * (columns + 1);
    p.score_strides[1] = transposed ? 1 : columns + 1, p.score_strides[2] = transposed ? rows : 1;
    cpu::select_detections(p, run.threads);
    run.add("select_detections boxes", out);
    run.add("select_detections scores", out_scores);
    run.add("select_detections labels", labels);
    run.add("select_detections counts", counts);
  }
}

template <class T>
void pasting(const Run& run) {
  constexpr int kCount = 50, kSide = 7, kHeight = 61, kWidth = 83;
  const auto masks = values<T>(kCount * kSide * kSide, 500);
  const auto in = boxes<float>(kCount, kWidth, 60, 50);
  auto out = unwritten<T>(kCount * kHeight * kWidth);
  cpu::paste_masks(
      {run.dtype, DType::kFloat32, masks.data(), in.data(), kCount, kSide, kHeight, kWidth, out.data()},
      run.threads);
  run.add("paste_masks", out);
}

// The deformable kernels may fuse their sums, so results agree within rounding, and all input is finite.
template <class T>
constexpr double kSumError = std::is_same_v<T, double>  ? 1e-10
                             : std::is_same_v<T, float> ? 1e-3
                                                        : 0.6;

template <class T>
void describe(Sampled& p, const Run& run, const std::vector<T>& value, int cells, int channels,
              int64_t queries) {
  p.dtype = run.dtype, p.images = 2, p.cells = cells, p.heads = 3, p.channels = channels, p.queries = queries;
  p.value = value.data(), p.head_stride = channels, p.cell_stride = 3 * channels;
  p.image_stride = p.cell_stride * cells;
}

template <class T>
void attention(const Run& run, int channels, int queries, bool discrete) {
  using W = Work<T>;
  constexpr int kCells = 16 * 8 + 4 * 2, kPoints = 7;
  const auto value = values<T>(2 * kCells * 3 * channels, 0);
  const auto weights = values<W>(2 * queries * 3 * kPoints, 0);
  std::vector<W> locations(2 * weights.size());
  for (W& each : locations) each = spoiled(uniform(-0.2, 1.2), 50);
  auto out = unwritten<T>(2 * queries * 3 * channels), of_value = unwritten<T>(value.size());
  auto of_locations = unwritten<W>(locations.size()), of_weights = unwritten<W>(weights.size());
  Attention p{};
  describe(p, run, value, kCells, channels, queries);
  p.levels[0] = {16, 8, 0, 0, 4}, p.levels[1] = {4, 2, 16 * 8, 4, 3}, p.level_count = 2, p.points = kPoints;
  p.locations = {locations.data(), nullptr, true}, p.weights = {weights.data(), nullptr, true};
  p.discrete = discrete, p.out = out.data();
  cpu::ms_deform_attn_forward(p, run.threads);
  run.add("ms_deform_attn", out, kSumError<T>);
  out = values<T>(out.size(), 0);
  p.out = out.data(), p.grad_value = of_value.data();
  p.locations.grad = of_locations.data(), p.weights.grad = of_weights.data();
  cpu::ms_deform_attn_backward(p, run.threads);
  run.add("ms_deform_attn's value gradient", of_value, kSumError<T>);
  run.add("ms_deform_attn's location gradient", of_locations, kSumError<W>);
  run.add("ms_deform_attn's weight gradient", of_weights, kSumError<W>);
}

template <class T>
void convolution(const Run& run, int channels) {
  using W = Work<T>;
  constexpr int kHeight = 9, kWidth = 11, kPixels = kHeight * kWidth, kTaps = 9;
  const auto input = values<T>(2 * 3 * channels * kPixels, 0);
  auto value = unwritten<T>(input.size());
  cpu::transpose({run.dtype, run.dtype, input.data(), value.data(), 2, 3 * channels, kPixels, 3 * channels},
                 run.threads);
  run.add("transpose", value);
  const auto mask = values<W>(2 * 3 * kTaps * kPixels, 0);
  const auto offset = values<W>(2 * mask.size(), 50);
  auto columns = unwritten<T>(value.size() * kTaps);
  auto of_value = unwritten<W>(value.size());
  auto of_offset = unwritten<W>(offset.size()), of_mask = unwritten<W>(mask.size());
  Convolution p{};
  describe(p, run, value, kPixels, channels, kPixels * kTaps);
  p.y = {kHeight, kHeight, 3, 1, 1, 1}, p.x = {kWidth, kWidth, 3, 1, 2, 2}, p.pixels = kPixels;
  p.offset = {{offset.data(), nullptr, true}, 2 * 3 * kTaps * kPixels, kPixels, 1};
  p.mask = {{mask.data(), nullptr, true}, 3 * kTaps * kPixels, kPixels, 1};
  p.out = columns.data();
  cpu::deform_conv2d_forward(p, run.threads);
  run.add("deform_conv2d", columns, kSumError<T>);
  columns = values<T>(columns.size(), 0);
  p.out = columns.data(), p.grad_value = of_value.data(), p.slope_at_edge = true;
  p.offset.grad = of_offset.data(), p.mask.grad = of_mask.data();
  cpu::deform_conv2d_backward(p, run.threads);
  run.add("deform_conv2d's input gradient", of_value, kSumError<W>);
  run.add("deform_conv2d's offset gradient", of_offset, kSumError<W>);
  run.add("deform_conv2d's mask gradient", of_mask, kSumError<W>);
}

template <class T>
void focal_loss(const Run& run, double gamma, bool derivative) {
  constexpr int kRows = 3001, kClasses = 15;
  const auto logits = values<T>(kRows * kClasses, 20);
  const auto weights = values<T>(kClasses + 1, 0);
  std::vector<int64_t> labels(kRows);
  for (int64_t& each : labels) each = below(kClasses + 1);
  auto out = unwritten<T>(logits.size());
  cpu::sigmoid_focal_loss({run.dtype, logits.data(), labels.data(), weights.data(), false, kRows,
                           kClasses + 1, kClasses, gamma, 0.25, derivative, out.data()},
                          run.threads);
  run.add("sigmoid_focal_loss", out);
}

void anchors(const Run& run) {
  const auto base = boxes<float>(9, 1, 300, 0);
  auto out = unwritten<float>(9 * 103 * 121 * 4);
  AnchorGrid p{};
  p.base = reinterpret_cast<const Box<float>*>(base.data()), p.base_count = 9, p.rows = 103, p.columns = 121;
  p.stride_y = 15.3f, p.stride_x = 7.7f, p.offset = 0.5f, p.out = reinterpret_cast<Box<float>*>(out.data());
  cpu::grid_anchors(p, run.threads);
  run.add("grid_anchors", out);
}

template <class T>
void every_op(const Run& run) {
  for (const PoolingCase& c : kPoolingCases) {
    for (Layout layout : {Layout::kContiguous, Layout::kChannelLast, Layout::kStrided}) {
      for (int one_in : {0, 200}) pooling<T>(run, c, layout, one_in);
    }
  }
  pasting<T>(run);
  for (int channels : {3, 32, 43}) {
    for (int queries : {5, 200}) attention<T>(run, channels, queries, channels == 3 && queries == 5);
    convolution<T>(run, channels);
  }
  for (double gamma : {2.0, 1.5}) {
    for (bool derivative : {false, true}) focal_loss<T>(run, gamma, derivative);
  }
  for (int64_t columns : {1, 7, 90}) select_detections<T>(run, 1501, columns, 300);
  if constexpr (std::is_floating_point_v<T>) {  // the other ops see only the working precision
    for (int64_t count : {1, 7, 131, 3001}) {
      for (double threshold : {0.0, 0.5, 1.0}) nms<T>(run, 1, count, threshold, 1, count);
      nms<T>(run, 1, count, 0.3, 5, count);
      nms<T>(run, 3, count, 0.3, 5, lesser<int64_t>(count, 20));
    }
    nms<T>(run, 1, 40001, 0.3, 1, 40001);
    propose<T>(run);
    for (int64_t columns : {1, 3, 41}) overlaps<T>(run, 9001, columns);
    for (int64_t columns : {1, 41}) rotated_overlaps<T>(run, 2001, columns);
    coding<T>(run);
  }
  if constexpr (std::is_same_v<T, float>) anchors(run);
}

}  // namespace
}  // namespace roiops

int main(int count, char** arguments) {
  using namespace roiops;
  const auto usage = [] {
    return puts("usage: every_op write|compare FILE [float16|bfloat16|float32|float64...]"), 2;
  };
  const std::string mode = count >= 3 ? arguments[1] : "";
  if (mode != "write" && mode != "compare") return usage();
  Results results(arguments[2], mode == "compare");
  for (const std::string& name :
       count > 3 ? std::vector<std::string>(arguments + 3, arguments + count) : kTypeNames) {
    const auto found = std::find(kTypeNames.begin(), kTypeNames.end(), name);
    if (found == kTypeNames.end()) return usage();
    const DType dtype = DType(found - kTypeNames.begin());
    for (int threads : {1, 3})
      with_element_type(dtype, [&](auto zero) { every_op<decltype(zero)>({results, dtype, threads}); });
  }
  return results.finish();
}
