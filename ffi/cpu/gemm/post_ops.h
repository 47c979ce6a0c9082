// What a product does to its finished sums while they are still in registers:
// target = activation(sums + bias + residual).
#pragma once

#include "ffi/common/calls/activation.h"
#include "ffi/cpu/vector/multiply_add.h"

namespace jaxops::cpu {

template <typename T>
struct PostOps {
  // Finishes one column of a tile, of which `rows` vectors and `lanes` lanes are real. The vectors
  // are passed in registers, so no microkernel needs a copy of each activation.
  using Finish = void (*)(const PostOps&, int64_t row, int64_t column, int64_t rows, int64_t lanes,
                          Vec<T>, Vec<T>, Vec<T>, Vec<T>, Vec<T>, Vec<T>);

  Stored<T> target;
  const T* bias;           // may be null
  Stored<T> residual;      // likewise
  int64_t pitch, columns;  // the pitch is the residual's too
  Activation activation;
  Finish finish;

  PostOps(Stored<T> target, int64_t pitch, int64_t columns, const T* bias = nullptr,
          Stored<T> residual = {}, Activation activation = {});

  // Whether this can be the target or the residual. Only a product of pairs takes bfloat16.
  static bool takes(Stored<T> array, bool paired) {
    return !array.converts() || (paired && array.storage() == Storage::kBFloat16);
  }

  // For the part that starts at this row and column, and is `width` wide.
  PostOps part(int64_t row, int64_t column, int64_t width) const {
    PostOps moved = *this;
    moved.target = target + (row * pitch + column);
    if (bias) moved.bias += column;
    if (residual) moved.residual = residual + (row * pitch + column);
    moved.columns = width;
    return moved;
  }
};

// Calls `use` with a function that reads, or one that writes, a vector of a post-op's array.
template <bool kMayConvert, typename T, typename Use>
JAXOPS_INLINE void with_reader(Stored<T> array, Use&& use) {
  if constexpr (kMayConvert) {
    const auto* const narrow = static_cast<const BFloat16*>(array.data());
    if (array.converts())
      return use([=](int64_t at, int64_t lanes) JAXOPS_LAMBDA { return read(narrow + at, lanes); });
  }
  use([=](int64_t at, int64_t lanes) JAXOPS_LAMBDA { return load(array.wide() + at, lanes); });
}

template <bool kMayConvert, typename T, typename Use>
JAXOPS_INLINE void with_writer(Stored<T> array, Use&& use) {
  if constexpr (kMayConvert) {
    auto* const narrow = static_cast<BFloat16*>(array.data());
    if (array.converts()) {
      return use([=](int64_t at, Vec<T> value, int64_t lanes) JAXOPS_LAMBDA {
        detail::store_halves(narrow + at, narrow_for_pairs(value), lanes);
      });
    }
  }
  use([=](int64_t at, Vec<T> value, int64_t lanes)
          JAXOPS_LAMBDA { store(array.wide() + at, value, lanes); });
}

}  // namespace jaxops::cpu
