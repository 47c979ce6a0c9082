// Whole matrix products, with any strides: dense layers, 1x1 convolutions and batched products. It
// cuts them into work items, packs what is worth packing, and runs the microkernels on the blocks.
#pragma once

#include <functional>

#include "ffi/cpu/gemm/gemm.h"

namespace jaxops::cpu {

// One of a matrix's steps is 1.
struct Strides {
  int64_t row, column;

  int64_t at(int64_t i, int64_t j) const { return i * row + j * column; }
  Strides transposed() const { return {column, row}; }
};

// How the three matrices are stored. Packing converts an operand, and a sum is rounded once, when
// it is complete.
struct ProductTypes {
  Storage left = Storage::kWide, right = Storage::kWide, target = Storage::kWide;
  bool paired = false;  // both operands give bfloat16, and are multiplied as pairs
};

struct ProductLayout {
  ProductShape shape;  // no size is 0
  Strides left, right, target;
  ProductTypes types;
  int64_t count = 1;       // of products with this layout
  bool prepacked = false;  // the right matrix is in panels, as `RightMatrix::packed` has them
  bool has_post_ops = false;
};

template <typename T>
struct ProductOperands {
  Stored<T> left, right, target;
  // Only for a row-major target.
  const T* bias = nullptr;
  Stored<T> residual = {};
  Activation activation = {};
};

// How a product is cut up. It depends on shapes alone.
struct ProductBlocking {
  ProductLayout layout;
  bool swapped;                // the layout is that of the transposed product, right^T left^T
  Split rows, columns, depth;  // among the work items
  int64_t chunk;               // the most depth that is multiplied at once
  bool packs_left, packs_right, prefetches_left, prefetches_right;
  bool stages;  // the sums build up in scratch, and not in the target

  ProductBlocking(const ProductLayout& given, int64_t value_bytes, const Machine& machine,
                  int64_t workers);

  int64_t items() const { return layout.count * depth.parts * rows.parts * columns.parts; }
  int64_t workspace_bytes(int64_t workers) const;
  Work work() const;

 private:
  void divide(int64_t workers);

  int64_t value_bytes_;  // of the computed type
};

// `operands(i)` gives product number i.
template <typename T>
void run_products(const ProductBlocking& blocking,
                  const std::function<ProductOperands<T>(int64_t)>& operands,
                  const Workers& workers);

}  // namespace jaxops::cpu
