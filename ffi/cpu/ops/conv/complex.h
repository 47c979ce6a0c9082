// Runs a convolution of complex data as one of float32 or float64, planned by `plan_real`.
#pragma once

#include "ffi/common/calls/conv.h"
#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu {

inline bool is_complex(const Call& call) {
  return !call.operands.empty() && jaxops::is_complex(call.operands.front().type);
}

// A complex channel is two real ones as it lies in memory, so only the kernel is copied.
Plan plan_complex(const Call& call, Direction direction, const Context& context, Planner plan_real);

}  // namespace jaxops::cpu
