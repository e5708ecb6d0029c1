// A batch of points, and the three things that the deformable ops do with them.
//
// The geometry is worked out with a lane for each point. The sums then have a lane for each channel, and keep
// up to eight vectors of a query's channels in registers across its points. A cell off the map is a spare
// row, so no loop has a branch.
#pragma once

#include "common/deformable/sampling.h"
#include "cpu/memory.h"
#include "cpu/simd/vector.h"

namespace roiops::cpu::ROIOPS_ISA {

// One head's cells.
template <class E>
struct Cells {
  E* first;
  int64_t stride;
  E* spare;  // stands for every cell that is off the map

  ROIOPS_INLINE E* at(int64_t cell) const { return cell < 0 ? spare : first + cell * stride; }
  ROIOPS_INLINE Cells from(int channel) const { return {first + channel, stride, spare}; }
};

// Some vectors of channels. If `kPartial`, there is one, of only `count` channels.
template <int kCount, bool kPartial>
struct ChannelBlock {
  static constexpr int kVectors = kCount;
  int count;

  template <class E>
  ROIOPS_INLINE auto get(const E* row, int vector) const {
    return kPartial ? load_up_to(row, count) : load(row + vector * kLanes<Work<E>>);
  }

  template <class E>
  ROIOPS_INLINE void put(E* row, int vector, Vector<Work<E>> value) const {
    kPartial ? store_up_to(row, value, count) : store(row + vector * kLanes<Work<E>>, value);
  }
};

// Calls body(first channel, block) on blocks that make up `channels`.
template <class W, class Body>
ROIOPS_INLINE void in_channel_blocks(int channels, Body body) {
  constexpr int kWidth = kLanes<W>;
  int first = 0;
  for (; channels - first >= 8 * kWidth; first += 8 * kWidth) body(first, ChannelBlock<8, false>{});
  if (channels - first >= 4 * kWidth) body(first, ChannelBlock<4, false>{}), first += 4 * kWidth;
  if (channels - first >= 2 * kWidth) body(first, ChannelBlock<2, false>{}), first += 2 * kWidth;
  if (channels - first >= kWidth) body(first, ChannelBlock<1, false>{}), first += kWidth;
  if (first < channels) body(first, ChannelBlock<1, true>{channels - first});
}

template <class W>
class Points {
 public:
  using V = Vector<W>;
  using I = Integer<W>;
  using Integers = Lanes<I, W>;
  static constexpr int kWidth = kLanes<W>;

  // An op fills these in. `pairs` is its own, and holds two numbers for each point.
  W *x, *y, *weight, *height, *width, *pairs;
  I* first_cell;
  char* spare;  // zeros, or a row that may be added to

  // There is room for `most` points, and a vector more.
  Points(Scratch& scratch, int most, int channels) : pitch_(ceil_div(most, kWidth) * kWidth + kWidth) {
    const size_t row = ceil_div(channels, kWidth) * size_t{kWidth}, arrays = 16 * size_t(pitch_) + row;
    W* next = scratch.hold<W>(arrays + 4 * size_t(pitch_) * kWidth);
    memset(next, 0, arrays * sizeof(W));
    const auto take = [&](size_t count) { return (next += count) - count; };
    x = take(pitch_), y = take(pitch_), weight = take(pitch_), height = take(pitch_), width = take(pitch_);
    pairs = take(2 * pitch_), first_cell = reinterpret_cast<I*>(take(pitch_));
    cell_ = reinterpret_cast<I*>(take(4 * pitch_)), factor_ = take(4 * pitch_);
    spare = reinterpret_cast<char*>(take(row)), products_ = reinterpret_cast<V*>(next);
  }

  // Finds the cells of `queries` queries with `each` points. If `nearest`, a point reads one cell.
  __attribute__((noinline)) void locate(int queries, int each, bool slope_at_edge, bool nearest) {
    queries_ = queries, each_ = each, slope_at_edge_ = slope_at_edge, nearest_ = nearest;
    const int pitch = pitch_;
    I* const cells = cell_;
    W* const factors = factor_;
    for (int i = 0; i < queries * each; i += kWidth) {
      const Place place = place_of(i);
      const Integers columns = to_integers(load(width + i)), rows = to_integers(load(height + i));
      const Integers top_left = load_bits<Integers>(first_cell + i) + place.top * columns + place.left;
      const Integers further = nearest ? Integers{} : place.inside;
      const Integers on_row[] = {place.inside & (place.top >= 0), further & (place.top + 1 < rows)};
      const Integers on_column[] = {place.left >= 0, further & (place.left + 1 < columns)};
      const V scale = load(weight + i);
#pragma GCC unroll 4
      for (int corner = 0; corner < 4; ++corner) {
        const Integers on_map = on_row[corner / 2] & on_column[corner % 2];
        const Integers cell = (top_left + (corner / 2 ? columns : Integers{}) + corner % 2) | ~on_map;
        memcpy(cells + corner * pitch + i, &cell, sizeof cell);
        store(factors + corner * pitch + i, on_map ? place.shares.weight(corner) * scale : V{});
      }
    }
  }

  // Writes each query's weighted sum to a row of `out`.
  template <class T>
  void gather(Cells<const T> map, int channels, T* out, int64_t out_stride) const {
    in_channel_blocks<W>(channels, [&](int first, auto block) {
      gather_block(block, map.from(first), out + first, out_stride);
    });
  }

  // Adds each query's row of `grad` to its cells.
  template <class T>
  void scatter(Cells<W> sums, int channels, const T* grad, int64_t grad_stride) const {
    in_channel_blocks<W>(channels, [&](int first, auto block) {
      scatter_block(block, sums.from(first), grad + first, grad_stride);
    });
  }

  // Replaces `x`, `y` and `weight` by their gradients.
  template <class T>
  void differentiate(Cells<const T> map, int channels, const T* grad, int64_t grad_stride) {
    in_channel_blocks<W>(channels, [&](int first, auto block) {
      multiply_block(block, map.from(first), grad + first, grad_stride, first > 0);
    });
    finish_gradients();
  }

 private:
  struct Place {
    Integers inside, top, left;
    Bilinear<V> shares;
  };

  static ROIOPS_INLINE Integers to_integers(V value) { return __builtin_convertvector(value, Integers); }

  ROIOPS_INLINE Place place_of(int i) const {
    V across = load(x + i), down = load(y + i);
    const Integers inside = is_inside(across, load(width + i), slope_at_edge_) &
                            is_inside(down, load(height + i), slope_at_edge_);
    const auto take_floor = [&](V& position) {
      position = inside ? position : V{};
      Integers whole = to_integers(position);
      whole += __builtin_convertvector(whole, V) > position;  // a true lane is -1
      position = nearest_ ? V{} : position - __builtin_convertvector(whole, V);
      return whole;
    };
    const Integers top = take_floor(down), left = take_floor(across);
    return {inside, top, left, {across, down}};
  }

  template <class Block, class T>
  __attribute__((noinline)) void gather_block(Block block, Cells<const T> map, T* out, int64_t stride) const {
    constexpr int kVectors = Block::kVectors,
                  kChains = kVectors > 2 ? 8 / kVectors : 4;  // enough sums to hide latency
    const int64_t pitch = pitch_;
    const I* cell = cell_;
    const W* factor = factor_;
    for (int queries = queries_, each = each_; queries > 0; --queries, out += stride) {
      V sums[kChains][kVectors] = {};
      for (const I* const end = cell + each; cell != end; ++cell, ++factor) {
#pragma GCC unroll 4
        for (int corner = 0; corner < 4; ++corner) {
          const T* const row = map.at(cell[corner * pitch]);
          const V scale = splat<V>(factor[corner * pitch]);
          V(&sum)[kVectors] = sums[corner % kChains];
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) sum[v] = multiply_add(block.get(row, v), scale, sum[v]);
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        V total = sums[0][v];
        if constexpr (kChains >= 2) total += sums[1][v];
        if constexpr (kChains == 4) total += sums[2][v] + sums[3][v];
        block.put(out, v, total);
      }
    }
  }

  template <class Block, class T>
  __attribute__((noinline)) void scatter_block(Block block, Cells<W> sums, const T* grad,
                                               int64_t stride) const {
    constexpr int kVectors = Block::kVectors;
    const int64_t pitch = pitch_;
    const I* cell = cell_;
    const W* factor = factor_;
    for (int queries = queries_, each = each_; queries > 0; --queries, grad += stride) {
      V outer[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) outer[v] = block.get(grad, v);
      for (const I* const end = cell + each; cell != end; ++cell, ++factor) {
#pragma GCC unroll 4
        for (int corner = 0; corner < 4; ++corner) {
          W* const row = sums.at(cell[corner * pitch]);
          const V scale = splat<V>(factor[corner * pitch]);
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v)
            block.put(row, v, multiply_add(outer[v], scale, block.get(row, v)));
        }
      }
    }
  }

  // Leaves a vector for each cell of each point, whose lanes add up to the cell's dot product with `grad`.
  template <class Block, class T>
  __attribute__((noinline)) void multiply_block(Block block, Cells<const T> map, const T* grad,
                                                int64_t stride, bool adds) const {
    constexpr int kVectors = Block::kVectors;
    const int64_t pitch = pitch_;
    const I* cell = cell_;
    V* products = products_;
    for (int queries = queries_, each = each_; queries > 0; --queries, grad += stride) {
      V outer[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) outer[v] = block.get(grad, v);
      for (const I* const end = cell + each; cell != end; ++cell, products += 4) {
#pragma GCC unroll 4
        for (int corner = 0; corner < 4; ++corner) {
          const T* const row = map.at(cell[corner * pitch]);
          V sum = block.get(row, 0) * outer[0];
#pragma GCC unroll 8
          for (int v = 1; v < kVectors; ++v) sum = multiply_add(block.get(row, v), outer[v], sum);
          products[corner] = adds ? products[corner] + sum : sum;
        }
      }
    }
  }

  __attribute__((noinline)) void finish_gradients() {
    const int count = queries_ * each_;
    memset(products_ + 4 * count, 0, 4 * (-count & (kWidth - 1)) * sizeof(V));
    for (int i = 0; i < count; i += kWidth) {
      V dots[4];
      for (int corner = 0; corner < 4; ++corner) {
        V rows[kWidth];
#pragma GCC unroll 16
        for (int lane = 0; lane < kWidth; ++lane) rows[lane] = products_[4 * (i + lane) + corner];
        dots[corner] = sums_of_lanes<W>(rows);
      }
      const Place place = place_of(i);
      const Integers moves = nearest_ ? Integers{} : place.inside;
      const V scale = load(weight + i);
      store(x + i, moves ? place.shares.slope_x(dots) * scale : V{});
      store(y + i, moves ? place.shares.slope_y(dots) * scale : V{});
      store(weight + i, place.inside ? (nearest_ ? dots[0] : place.shares.of(dots)) : V{});
    }
  }

  int pitch_, queries_ = 0, each_ = 0;
  bool slope_at_edge_ = false, nearest_ = false;
  I* cell_;    // [4, pitch], or -1 off the map
  W* factor_;  // [4, pitch]
  V* products_;
};

}  // namespace roiops::cpu::ROIOPS_ISA
