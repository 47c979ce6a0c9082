// FFI arguments of resampling: multiplying one axis of an array by a matrix that is mostly zeros.
//
//   x (*members, ..., inputs, inner), weights (*members, inputs, outputs)
//       -> y (*members, ..., outputs, inner)
//
// With `by` "gather" or "scatter", the second operand is `(*members, n)` indices instead. A gather
// reads x at one for each output, clamped. A scatter adds each input at its own, if that is in y.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

struct ResampleCall {
  enum By { kWeights, kGather, kScatter };

  By by;
  int64_t members, outer, inputs, outputs, inner;
  const Tensor *x, *table, *y;  // the table has the weights or the indices

  explicit ResampleCall(const Call& call) {
    call.expect_counts(2, 1);
    by = call.attributes.has("by")
             ? call.attributes.choice<By>("by", {"weights", "gather", "scatter"})
             : kWeights;
    table = &call.operands[1];
    const int64_t own_axes = by == kWeights ? 2 : 1, member_axes = table->shape.rank() - own_axes;
    require(member_axes >= 0, "the weights or indices have shape ", table->shape,
            "; they need at least ", own_axes, " axes");
    const Tensor& source = call.operands[0].expect_floats("x", member_axes + 2);
    const Tensor& target = call.results[0].expect_floats("y", 2);
    const Shape leading = source.shape.first(member_axes);
    const int64_t axis = source.shape.rank() - 2;
    members = leading.elements(), outer = source.shape.elements(member_axes, axis);
    inputs = source.shape[axis], outputs = target.shape.dim(-2), inner = source.shape.dim(-1);
    x = &source.expect_mixed("x", DataType::kFloat32, source.shape);
    y = &target.expect("y", x->type, source.shape.first(axis).then({outputs, inner}));
    if (by == kWeights) {
      table->expect("weights", DataType::kFloat32, leading.then({inputs, outputs}));
      return;
    }
    require(by == kScatter || inputs > 0, "x has no positions to gather");
    const Shape wanted = leading.then({by == kGather ? outputs : inputs});
    table->expect("indices", DataType::kInt32, wanted);
  }
};

}  // namespace jaxops
