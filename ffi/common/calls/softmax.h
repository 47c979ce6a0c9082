// FFI arguments of softmax and its gradient. The result may alias an operand.
//
//   softmax       (x) -> y
//   softmax_grad  (dy, y) -> dx
#pragma once

#include "ffi/common/axis_view.h"

namespace jaxops {

struct SoftmaxCall : AxisView {
  const Tensor* source;  // x, or dy
  const Tensor* y;       // null unless this is the gradient

  SoftmaxCall(const Call& call, bool gradient)
      : AxisView(call, 1 + gradient),
        source(&call.operands.front()),
        y(gradient ? &call.operands.back() : nullptr) {}
};

}  // namespace jaxops
