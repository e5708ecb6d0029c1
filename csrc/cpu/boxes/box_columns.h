// Boxes as one array per field. `Shape` is Box or PreparedBox, and Shape<W*> points to the arrays.
#pragma once

#include "common/boxes/rotated_box.h"

namespace roiops::cpu {

// Boxes as one array per coordinate, padded with points to whole vectors.
template <class W>
using BoxColumns = Box<W*>;

// Calls body with each field of `a` and the same field of `b`.
template <class A, class B, class Body>
ROIOPS_INLINE void each_field(Box<A>& a, const Box<B>& b, Body body) {
  body(a.x1, b.x1), body(a.y1, b.y1), body(a.x2, b.x2), body(a.y2, b.y2);
}

template <class A, class B, class Body>
ROIOPS_INLINE void each_field(PreparedBox<A>& a, const PreparedBox<B>& b, Body body) {
  body(a.x, b.x), body(a.y, b.y), body(a.half_width, b.half_width), body(a.half_height, b.half_height);
  body(a.degrees, b.degrees), body(a.cos, b.cos), body(a.sin, b.sin);
}

// Arrays that start at `values`, `pitch` elements apart.
template <template <class> class Shape, class W>
ROIOPS_INLINE Shape<W*> columns_from(W* values, size_t pitch) {
  Shape<W*> columns;
  size_t field = 0;
  each_field(columns, Shape<W>{}, [&](W*& column, W) { column = values + pitch * field++; });
  return columns;
}

template <template <class> class Shape, class W>
ROIOPS_INLINE Shape<W> box_at(const Shape<W*>& columns, size_t at) {
  Shape<W> box;
  each_field(box, columns, [&](W& field, const W* column) { field = column[at]; });
  return box;
}

template <template <class> class Shape, class W>
ROIOPS_INLINE void set_box(Shape<W*> columns, size_t at, const Shape<W>& box) {
  each_field(columns, box, [&](W* column, W field) { column[at] = field; });
}

}  // namespace roiops::cpu
