// FFI arguments of convolution with prepacked weights. These calls have one member. A
// packed kernel suits only the library that made it, so they are never exported.
//
//   pack_kernel                     w -> packed
//   packed_conv, packed_var_conv    the forward calls of conv.h, with `packed` in place of w
#pragma once

#include <algorithm>

#include "ffi/common/calls/conv.h"

namespace jaxops {

// All that a packed kernel's layout depends on. An empty algorithm asks the planner for one.
struct PackedKernel {
  std::string algorithm;
  bool keeps_plain;  // beside pairs, as bfloat16
  Shape shape;       // of the plain kernel, with its member axis
  int64_t groups;
  Spatial window{1, 1, 1}, strides{1, 1, 1};

  explicit PackedKernel(const Attributes& attributes)
      : algorithm(attributes.text("algorithm")),
        keeps_plain(attributes.has("keeps_plain") && attributes.flag("keeps_plain")),
        groups(attributes.integer("groups", 1)) {
    const Shape& given = attributes.integers("strides", -1, 1);
    const int64_t rank = given.rank();
    require(1 <= rank && rank <= 3, "strides=", given, " must have 1 to 3 entries");
    shape = Shape{1}.then(attributes.integers("kernel_shape", rank + 2, 1));
    std::copy_n(shape.begin() + 1, rank, window.end() - rank);
    std::copy_n(given.begin(), rank, strides.end() - rank);
    require(shape.dim(-1) % groups == 0, "groups=", groups, " must divide the ", shape.dim(-1),
            " output channels");
  }
};

}  // namespace jaxops
