// What a product does to its finished sums while they are still in registers:
// target = activation(sums + bias + residual).
#pragma once

#include "ffi/common/calls/activation.h"
#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {

template <typename T>
struct PostOps {
  // Finishes one column of a tile, of which `rows` vectors and `lanes` lanes are real. The vectors
  // are passed in registers, so no microkernel needs a copy of each activation.
  using Finish = void (*)(const PostOps&, int64_t row, int64_t column, int64_t rows, int64_t lanes,
                          Vec<T>, Vec<T>, Vec<T>, Vec<T>, Vec<T>, Vec<T>);

  T* target;
  const T *bias, *residual;  // either may be null
  int64_t pitch, columns;    // the pitch is the residual's too
  Activation activation;
  Finish finish;

  PostOps(T* target, int64_t pitch, int64_t columns, const T* bias = nullptr,
          const T* residual = nullptr, Activation activation = {});

  // For the part that starts at this row and column, and is `width` wide.
  PostOps part(int64_t row, int64_t column, int64_t width) const {
    PostOps moved = *this;
    moved.target += row * pitch + column;
    if (bias) moved.bias += column;
    if (residual) moved.residual += row * pitch + column;
    moved.columns = width;
    return moved;
  }
};

}  // namespace jaxops::cpu
