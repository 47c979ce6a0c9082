// Matrix multiplication (GEMM) of blocks that fit in cache. Whole products and the convolution
// algorithms are built on it.
#pragma once

#include <algorithm>

#include "ffi/common/arithmetic.h"
#include "ffi/cpu/gemm/post_ops.h"
#include "ffi/cpu/gemm/prefetcher.h"
#include "ffi/cpu/machine.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {

// The width of a panel of the packed right operand, and so of a microkernel's tile.
template <typename T>
inline constexpr int64_t kPanel = kTileVectors * kLanes<T>;

// The rows of the left matrix that pass each panel together.
inline constexpr int64_t kBandRows = 8 * kTileRows;

// A row pitch of whole vectors, padded so that the rows fall in different cache sets.
template <typename T>
constexpr int64_t padded_pitch(int64_t size) {
  const int64_t pitch = round_up(size, kLanes<T>), line = kCacheLine / sizeof(T);
  return pitch % (2 * line) == 0 ? pitch + line : pitch;
}

// The steps in which a microkernel takes `depth` values. If `paired`, each 32 bits of both its
// operands hold two bfloat16 values that are neighbours in depth, and an odd last one has a zero.
constexpr int64_t count_steps(int64_t depth, bool paired) { return (depth + paired) >> paired; }

// The three forms of a product's left matrix. `below(n)` leaves out its first n rows.
template <typename T>
struct LeftMatrix {
  const T* data;
  int64_t row_step, depth_step;

  LeftMatrix below(int64_t rows) const { return {data + rows * row_step, row_step, depth_step}; }
};

// An indirect matrix: each row is several segments of one length, reached through pointers. Row i's
// segment s is at starts[s * pitch + i] + offset.
template <typename T>
struct LeftRows {
  const T* const* starts;
  int64_t pitch, length, offset;
  const T* zeros;  // a tile skips a segment that starts here in all its rows

  LeftRows below(int64_t rows) const { return {starts + rows, pitch, length, offset, zeros}; }
};

// Column k is contiguous, at starts[k] + offset.
template <typename T>
struct LeftColumns {
  const T* const* starts;
  int64_t offset;

  LeftColumns below(int64_t rows) const { return {starts, offset + rows}; }
};

// Column n of row k is at data[n / kPanel * panel_step + k * depth_step + n % kPanel].
template <typename T>
struct RightMatrix {
  const T* data;
  int64_t panel_step, depth_step;
  bool paired = false;  // k then counts steps, and the left operand holds pairs too

  static RightMatrix row_major(const T* data, int64_t pitch) { return {data, kPanel<T>, pitch}; }

  // Each panel is contiguous.
  static RightMatrix packed(const T* data, int64_t depth, int64_t columns, bool paired = false) {
    const int64_t width = std::min(kPanel<T>, round_up(columns, kLanes<T>));
    return {data, count_steps(depth, paired) * width, width, paired};
  }
  static int64_t packed_size(int64_t depth, int64_t columns, bool paired = false) {
    return ceil_div(columns, kPanel<T>) * packed(nullptr, depth, columns, paired).panel_step;
  }
};

// Prepacked right matrices of one shape, each in whole panels, one after another.
template <typename T>
struct PackedMatrices {
  const T* data;
  int64_t depth, columns;
  bool paired = false;

  int64_t matrix_size() const { return RightMatrix<T>::packed_size(depth, columns, paired); }

  // The submatrix that starts at a row, and at a column that starts a panel.
  RightMatrix<T> part(int64_t matrix, int64_t row, int64_t column) const {
    auto found = RightMatrix<T>::packed(data + matrix * matrix_size(), depth, columns, paired);
    found.data +=
        column / kPanel<T> * found.panel_step + count_steps(row, paired) * found.depth_step;
    return found;
  }
  void enqueue_prefetch(Prefetcher& prefetcher, int64_t matrix, Range rows, Range within) const {
    const RightMatrix<T> first = part(matrix, rows.begin, within.begin);
    prefetcher.add(first.data, count_steps(rows.size(), paired) * first.depth_step,
                   ceil_div(within.size(), kPanel<T>), first.panel_step);
  }
};

struct ProductShape {
  int64_t rows, columns, depth;

  int64_t products() const { return rows * columns * depth; }
};

// sums = left * right, or += if `add`. The columns are rounded up to whole vectors, in both `right`
// and `sums`. It advances `prefetcher` as it goes. With `post_ops`, which LeftColumns does not
// support, the result goes to their target and `sums` is not written.
template <typename T, typename Left>
void multiply(const ProductShape& shape, const Left& left, const RightMatrix<T>& right, T* sums,
              int64_t pitch, bool add, Prefetcher* prefetcher = nullptr,
              const PostOps<T>* post_ops = nullptr);

// Packs `depth` rows of `columns` values into rows of panels like `layout`'s, starting at `to`,
// with zeros up to a whole vector. Element (k, n) is from[k * pitch + n], or if `transposed`,
// from[n * pitch + k]. Pairs are made from bfloat16, or by rounding float32.
template <typename T>
void pack_panels(T* to, const RightMatrix<T>& layout, Stored<T> from, int64_t pitch, int64_t depth,
                 int64_t columns, bool transposed);

// The same for a left matrix, whose rows are then `to_pitch` apart. Element (i, k) is
// from[i * pitch + k], or if `transposed`, from[k * pitch + i].
template <typename T>
LeftMatrix<T> pack_rows(T* to, int64_t to_pitch, Stored<T> from, int64_t pitch, int64_t rows,
                        int64_t depth, bool transposed, bool paired);

// The work of `count` products of this shape.
template <typename T>
Work product_work(double count, double rows, int64_t columns, double depth) {
  const int64_t vectors = ceil_div(columns, kLanes<T>);
  Work work;
  work.add(Cost::kMultiplyAdd, count * rows * double(vectors) * depth);
  work.add(Cost::kThinStep, count * rows * (vectors == 1) * depth);
  work.add(Cost::kStoreSum, count * rows * double(vectors));
  work.add(Cost::kProduct, count * double(ceil_div(vectors, kTileVectors)));
  return work;
}

}  // namespace jaxops::cpu
