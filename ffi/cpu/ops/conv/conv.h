// Plans a forward convolution whose weights are already packed.
#pragma once

#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu {

// `packed` is the kernel as packed for the algorithm that the context forces. The call has one
// member.
Plan plan_packed(const Call& call, const Context& context, bool ragged, const float* packed);

}  // namespace jaxops::cpu
