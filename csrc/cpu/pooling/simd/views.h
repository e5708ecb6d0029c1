// How a pooling op sees a map and a RoI's bins: by vectors of channels, or by planes.
#pragma once

#include "cpu/pooling/pooling_tasks.h"
#include "cpu/simd/vector.h"

namespace roiops::cpu::ROIOPS_ISA {

// One RoI, for the channels that a view holds.
struct Part {
  const Footprint& roi;
  const char* record;
  Span channels;
  Span bin_rows;
  Scratch& line;  // for the op's own use
};

// Strides are in elements. `origin` is the offset that data[0] would have in a whole map of those strides.
template <class T>
struct Cells {
  T* data;
  int64_t row_stride, column_stride, origin;
  Span rows;  // going backward, those that may be added to

  ROIOPS_INLINE T* at(int y, int x) const { return data + (y * row_stride + x * column_stride - origin); }
};

// A view of kVectors vectors of channels, in a channel block or a channel-last map.
template <class T, int kVectors, bool kKnownFinite = false>
struct VectorView : Cells<T> {
  using Value = Vector<Work<T>>;
  static constexpr int kWidth = kLanes<Work<T>>, kDepth = kVectors;
  static constexpr bool kFinite = kKnownFinite;

  ROIOPS_INLINE static Value read(const T* cell, int v) { return load(cell + v * kWidth); }
  ROIOPS_INLINE static void write(T* cell, int v, Value value) {
    reinterpret_cast<Value*>(cell)[v] = value;  // only channel blocks are written
  }
};

// A view of kPlanes channels, each of which is read on its own.
template <class T, int kPlanes = 1>
struct PlaneView : Cells<T> {
  using Value = Work<T>;
  static constexpr int kWidth = 1, kDepth = kPlanes;
  static constexpr bool kFinite = false;

  int64_t channel_stride;

  ROIOPS_INLINE Value read(const T* cell, int v) const { return widen(cell[v * channel_stride]); }
  ROIOPS_INLINE void write(T* cell, int v, Value value) const { cell[v * channel_stride] = value; }
};

// The bins of a part, in row order and in the layout of a channel block.
template <class W, int kDepth>
struct VectorBins {
  Vector<W>* values;
  uintptr_t ahead, step;
  const Vector<W>* pending;  // if not null, the last RoI's output, which is yet to go to `ahead`

  // The pooled tensor is seldom in cache, so each bin hides a share of the wait. It prefetches some of the
  // next RoI's output, or streams out some of the previous one's.
  ROIOPS_INLINE void next() {
    if (kCanStream && pending) {
#pragma GCC unroll 4
      for (int v = 0; v < kDepth; ++v) stream(reinterpret_cast<Vector<W>*>(ahead) + v, *pending++);
    } else {
#pragma GCC unroll 4
      for (size_t line = 0; line < kDepth * sizeof(Vector<W>); line += 64)
        __builtin_prefetch(reinterpret_cast<void*>(ahead + line));
    }
    ahead += step, values += kDepth;
  }
  ROIOPS_INLINE void skip(int count) { ahead += count * step, values += count * kDepth; }
  ROIOPS_INLINE Vector<W> get(int v) const { return values[v]; }
  ROIOPS_INLINE void set(int v, Vector<W> value) const { values[v] = value; }
};

// The bins of a part, in the pooled tensor itself.
template <class T>
struct PlaneBins {
  T* values;
  int64_t channel_stride;

  ROIOPS_INLINE void next() { ++values; }
  ROIOPS_INLINE void skip(int count) { values += count; }
  ROIOPS_INLINE Work<T> get(int v) const { return widen(values[v * channel_stride]); }
  ROIOPS_INLINE void set(int v, Work<T> value) const { values[v * channel_stride] = narrow<T>(value); }
};

// Runs the statement that follows for each vector `v` of a cell.
#define ROIOPS_EACH_VECTOR(v) _Pragma("GCC unroll 4") for (int v = 0; v < View::kDepth; ++v)

}  // namespace roiops::cpu::ROIOPS_ISA
