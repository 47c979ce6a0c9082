// FFI arguments of a batched matrix product, (left, right) -> result, with its axes in any order.
//
// The attributes `left`, `right` and `result` label each array's last axes: 0 for the rows, 1 for
// the columns, 2 for the summed axis, and from 3 on, the batch axes. An operand that lacks a batch
// axis is repeated along it. No array ends in a batch axis. Each may be any of float32,
// bfloat16 and float16.
#pragma once

#include <algorithm>

#include "ffi/common/call.h"

namespace jaxops {

struct MatmulCall {
  enum Label : int64_t { kRows, kColumns, kDepth, kFirstBatch };

  struct Array {
    const Tensor* tensor;
    Shape strides;  // by label, and 0 for one that it lacks
  };

  Shape sizes;  // by label; the last batch axis is the members'
  Array left, right, result;

  explicit MatmulCall(const Call& call) {
    call.expect_counts(2, 1);
    const int64_t labelled = call.attributes.integers("result", -1, 0).rank();
    require(labelled >= 2, "the result needs labels for its rows and columns");
    const Tensor& made = call.results[0].expect_floats("the result", labelled);
    leading_ = made.shape.first(made.shape.rank() - labelled);
    sizes.assign(labelled + 1, -1);
    sizes.push_back(leading_.elements());
    result = describe("result", made, call, kDepth);
    left = describe("left", call.operands[0], call, kColumns);
    right = describe("right", call.operands[1], call, kRows);
  }

 private:
  Array describe(const char* name, const Tensor& tensor, const Call& call, Label lacked) {
    const Shape& labels = call.attributes.integers(name, -1, 0);
    const auto count = [&](int64_t label) {
      return std::count(labels.begin(), labels.end(), label);
    };
    for (const Label label : {kRows, kColumns, kDepth}) {
      require(count(label) == (label != lacked) && labels.back() < kFirstBatch, name, "=", labels,
              " must hold 0, 1 and 2 once each, but for ", int(lacked), ", and end in one of them");
    }
    tensor.expect_floats(name, labels.rank());
    Array array{&tensor, Shape(sizes.size(), 0)};
    Shape wanted(labels.size(), 0);
    int64_t stride = 1;
    for (int64_t axis = labels.rank(); axis-- > 0;) {
      const int64_t label = labels[axis];
      require(label + 1 < sizes.rank() && count(label) == 1, name, "=", labels,
              " repeats a label, or has one beyond ", sizes.rank() - 2);
      if (sizes[label] < 0) sizes[label] = tensor.shape.dim(axis - labels.rank());
      array.strides[label] = stride;
      stride = checked_product(stride, wanted[axis] = sizes[label]);
    }
    array.strides.back() = stride;
    tensor.expect_mixed(name, call.results[0].type, leading_.then(wanted));
    return array;
  }

  Shape leading_;
};

}  // namespace jaxops
