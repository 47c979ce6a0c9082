// Argument checks shared by the ops that work along one axis: softmax and LRN.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

// Every operand and the result as (outer, length, inner), around the attribute `axis`, which
// counts from the end.
struct AxisView {
  DataType type;
  int64_t outer, length, inner;
  const Tensor* result;

  AxisView(const Call& call, size_t operands) {
    call.expect_counts(operands, 1);
    result = &call.results.front().expect_floats("the result", 0);
    type = result->type;
    const Shape& shape = result->shape;
    for (const Tensor& operand : call.operands) operand.expect("an operand", type, shape);
    const int64_t axis = shape.rank() + call.attributes.integer("axis", -shape.rank(), -1);
    outer = shape.elements(0, axis);
    length = shape[axis];
    inner = shape.elements(axis + 1, shape.rank());
  }

  int64_t size() const { return result->shape.elements(); }
};

}  // namespace jaxops
