// FFI arguments of global max pooling over each image of a ragged batch.
//
//   image_max  (x, sizes) -> one row for each image, -inf if it is empty
#pragma once

#include "ffi/common/image_map.h"
#include "ffi/common/ragged.h"

namespace jaxops {

struct ImageMaxCall : ImageMapCall {
  RaggedShape input, output;
  RaggedSizes sizes;

  explicit ImageMaxCall(const Call& call)
      : ImageMapCall(call, 1 + RaggedSizes::rank_of(call), /*transposed=*/false),
        input(RaggedShape::decode("x", *x, *x)),
        output(RaggedShape::decode("the output", *y, *x)),
        sizes(RaggedSizes::decode(call, 1, "max_size", *x)) {
    require(input.channels == output.channels, "x and the output must have the same channels");
  }
};

}  // namespace jaxops
