// Whole matrix products, with any strides: dense layers, 1x1 convolutions and batched products. It
// cuts them into work items, packs what is worth packing, and runs the microkernels on the blocks.
#pragma once

#include <functional>

#include "ffi/cpu/gemm/gemm.h"

namespace jaxops::cpu {

// The types of a product whose operands and result are stored as S. Packing converts a stored value
// to a multiplied one, and a sum is rounded to the stored type once, when it is complete.
template <typename S>
struct ProductTypes {
  using Stored = S;
  using Multiplied = Wide<S>;
  using Summed = Wide<S>;
};

// One of a matrix's steps is 1.
struct Strides {
  int64_t row, column;

  int64_t at(int64_t i, int64_t j) const { return i * row + j * column; }
  Strides transposed() const { return {column, row}; }
};

struct ProductLayout {
  ProductShape shape;  // no size is 0
  Strides left, right, target;
  int64_t count = 1;       // of products with this layout
  bool prepacked = false;  // the right matrix is in panels, as `RightMatrix::packed` has them
  bool has_post_ops = false;
};

template <typename S>
struct ProductOperands {
  const S *left, *right;
  S* target;
  // Only for a row-major target, in a type that is summed as it is stored.
  const S *bias = nullptr, *residual = nullptr;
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

  ProductBlocking(const ProductLayout& given, int64_t stored_bytes, const Machine& machine,
                  int64_t workers);

  int64_t items() const { return layout.count * depth.parts * rows.parts * columns.parts; }
  int64_t workspace_bytes(int64_t workers) const;
  Work work() const;

 private:
  void divide(int64_t workers);

  int64_t value_bytes_;  // of the multiplied and summed types
  bool converts_;
};

// `operands(i)` gives product number i.
template <typename S>
void run_products(const ProductBlocking& blocking,
                  const std::function<ProductOperands<S>(int64_t)>& operands,
                  const Workers& workers);

}  // namespace jaxops::cpu
