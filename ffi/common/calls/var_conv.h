// FFI arguments of ragged convolution: those of conv.h, with x's sizes as the third operand
// onwards.
#pragma once

#include "ffi/common/calls/conv.h"
#include "ffi/common/ragged.h"

namespace jaxops {

struct VarConvCall : ConvOperands {
  RaggedWindow window;

  VarConvCall(const Call& call, Direction direction, Types types = Types::kSame)
      : ConvOperands(call, direction, RaggedSizes::rank_of(call), -1, types),
        window(
            RaggedWindow::decode(call, 2, *x, {type, expect(*y, "the output", y->shape).shape})) {
    const Spatial taps = window.each(&WindowAxis::taps);
    expect_kernel(RaggedShape::leading_axes(*x), Shape(taps.end() - window.rank, taps.end()));
  }
};

}  // namespace jaxops
