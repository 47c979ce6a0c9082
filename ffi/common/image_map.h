// Argument checks shared by the ops that map one channels-last batch of images to another, such as
// pooling and resizing.
#pragma once

#include "ffi/common/call.h"
#include "ffi/common/spatial.h"

namespace jaxops {

// The op reads x and writes y. Its transpose reads dy and writes dx, which have the same shapes.
// Either way the source, which is read, is the first operand, and the target is the result.
struct ImageMapCall {
  bool transposed;
  const Tensor *x, *y;
  DataType type;

  ImageMapCall(const Call& call, size_t operands, bool transposed) : transposed(transposed) {
    call.expect_counts(operands, 1);
    x = &(transposed ? call.results : call.operands).front().expect_floats("x", 2);
    y = &(transposed ? call.operands : call.results).front().expect_floats("y", 2);
    type = x->type;
  }

  const Tensor& source() const { return transposed ? *y : *x; }
  const Tensor& target() const { return transposed ? *x : *y; }
};

// The sizes of a dense x and y, which are (*leading, *spatial, channels) and differ only spatially.
struct DenseSizes {
  int64_t images = 0;
  Spatial input{1, 1, 1}, output{1, 1, 1};

  DenseSizes() = default;
  DenseSizes(const ImageMapCall& call, int64_t rank) {
    const Shape& x = call.x->expect_floats("x", rank + 1).shape;
    const Shape& y = call.y->expect_floats("y", rank + 1).shape;
    Shape expected = x;
    for (int axis = first_axis(rank); axis < 3; ++axis) {
      input[axis] = x.dim(axis - 4);
      output[axis] = expected.end()[axis - 4] = y.dim(axis - 4);
      require(input[axis] <= kMaxExtent && output[axis] <= kMaxExtent, "a spatial size exceeds ",
              kMaxExtent, "; split the image");
    }
    call.y->expect("y", call.type, expected);
    images = x.elements(0, x.rank() - rank - 1);
  }
};

}  // namespace jaxops
