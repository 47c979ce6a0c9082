// FFI arguments of local response normalisation (LRN).
//
//   lrn       (x) -> y
//   lrn_grad  (v, x) -> the Jacobian, or its transpose, times v
#pragma once

#include "ffi/common/axis_view.h"

namespace jaxops {

// y[c] = x[c] * (k + scale * sum of x[j]^2 for j in [c - below, c + above]) ^ -beta
struct Lrn {
  int64_t size, below, above;  // below and above are clipped to the axis's length
  double scale, beta, k;

  Lrn(const Attributes& attributes, int64_t length) : size(attributes.integer("size", 1)) {
    const int64_t reach = length > 0 ? length - 1 : 0;
    below = (size - 1) / 2 < reach ? (size - 1) / 2 : reach;
    above = size / 2 < reach ? size / 2 : reach;
    scale = attributes.number("alpha") / double(size);
    beta = attributes.number("beta");
    k = attributes.number("k");
  }
};

struct LrnCall : AxisView {
  enum class Mode { kValue, kJacobian, kTransposed };

  Lrn lrn;
  Mode mode = Mode::kValue;
  const Tensor* x;
  const Tensor* v = nullptr;

  LrnCall(const Call& call, bool gradient)
      : AxisView(call, 1 + gradient), lrn(call.attributes, length), x(&call.operands.back()) {
    if (!gradient) return;
    mode = call.attributes.flag("transpose") ? Mode::kTransposed : Mode::kJacobian;
    v = &call.operands.front();
  }
};

}  // namespace jaxops
