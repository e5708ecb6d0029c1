// The points of deformable attention, for the kernels in sampling.cuh and backward.cuh.
#include "cuda/deformable/backward.cuh"

namespace roiops::cuda {
namespace {

struct AttentionPoints {
  static constexpr bool kOnePerQuery = false;

  Attention p;
  LevelSource source;

  explicit AttentionPoints(const Attention& p) : p(p), source{{}, p.level_count, p.shapes, p.starts} {
    for (int i = 0; i < p.level_count; ++i) source.levels[i] = p.levels[i];
  }

  ROIOPS_INLINE int per_query() const { return p.points; }
  const LevelSource& levels() const { return source; }
  __device__ __forceinline__ void prepare(LevelTable& table) const { source.fill(table, p.cells); }

  __device__ __forceinline__ int64_t index_of(PointId id) const {
    return (id.plane.image * p.queries * p.heads + id.plane.head) * p.points +
           (id.query * p.heads * p.points + id.point);
  }

  __device__ __forceinline__ static const BoundedLevel& level_of(const LevelTable& table, PointId id) {
    int index = 0;
    while (static_cast<int>(id.point) >= table.at[index].end_point) ++index;
    return table.at[index];
  }

  template <class T, class W = Work<T>>
  __device__ __forceinline__ Point<W> read(const LevelTable& table, PointId id) const {
    const int64_t index = index_of(id);
    const W x = p.locations.read<T>(2 * index), y = p.locations.read<T>(2 * index + 1);
    const W weight = p.weights.read<T>(index);
    const BoundedLevel level = level_of(table, id);
    const auto position = [&](W location, W size) {
      return p.discrete ? floor(discrete_position(location, size)) : attention_position(location, size);
    };
    Point<W> point = Point<W>::at(position(y, level.height), position(x, level.width), weight, level, false);
    if (p.discrete) point.on_map &= 1;
    return point;
  }

  template <class T, class W = Work<T>>
  __device__ __forceinline__ void write_grads(const LevelTable& table, PointId id, const Point<W>& point,
                                              const W (&dots)[4]) const {
    const int64_t index = index_of(id);
    const BoundedLevel& level = level_of(table, id);
    const bool slopes = point.inside && !p.discrete;
    p.locations.write_grad<T>(2 * index,
                              slopes ? point.between.slope_x(dots) * point.weight * level.width : 0);
    p.locations.write_grad<T>(2 * index + 1,
                              slopes ? point.between.slope_y(dots) * point.weight * level.height : 0);
    p.weights.write_grad<T>(index, slopes ? point.between.of(dots) : point.inside ? dots[0] : 0);
  }
};

}  // namespace

void ms_deform_attn_forward(const Attention& p, const Queue& queue) {
  sample_forward(AttentionPoints(p), queue);
}

void ms_deform_attn_backward(const Attention& p, const Queue& queue) {
  sample_backward(AttentionPoints(p), p.locations.grad != nullptr, {false, false}, queue);
}

}  // namespace roiops::cuda
