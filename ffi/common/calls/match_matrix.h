// FFI arguments of the pairwise products of two ragged batches,
// out[b][i, j, t] = left[b][i, t] . right[b][j], where i and j count an image's pixels. Each call
// ends with left's sizes, then right's.
//
//   match_matrix             (left, right) -> out
//   match_matrix_left_grad   (dout, right) -> dleft
//   match_matrix_right_grad  (left, dout) -> dright
#pragma once

#include "ffi/common/ragged.h"

namespace jaxops {

struct MatchMatrixCall {
  enum class Computed { kOut, kLeft, kRight };  // which tensor is the result

  const Tensor *left, *right, *out, *result;
  RaggedShape left_rows, right_rows, out_rows;
  RaggedSizes left_sizes, right_sizes;

  MatchMatrixCall(const Call& call, Computed computed) {
    const int64_t left_rank = RaggedSizes::rank_of(call, "x_max_size");
    call.expect_counts(2 + left_rank + RaggedSizes::rank_of(call, "y_max_size"), 1);
    const Tensor *first = &call.operands[0], *second = &call.operands[1];
    result = &call.results[0];
    left = computed == Computed::kLeft ? result : first;
    right = computed == Computed::kRight ? result : second;
    out = computed == Computed::kOut ? result : computed == Computed::kLeft ? first : second;
    left_rows = RaggedShape::decode("x", *left, *first);
    right_rows = RaggedShape::decode("y", *right, *first);
    out_rows = RaggedShape::decode("the output", *out, *first);
    left_sizes = RaggedSizes::decode(call, 2, "x_max_size", *first);
    right_sizes = RaggedSizes::decode(call, 2 + left_rank, "y_max_size", *first);
    require(left_sizes.images == right_sizes.images &&
                left_rows.channels == checked_product(count(), depth()),
            "x and y must have as many sequences, and x a vector like y's for each output channel");
  }

  int64_t count() const { return out_rows.channels; }  // of values of t
  int64_t depth() const { return right_rows.channels; }
};

}  // namespace jaxops
