// Plans a forward convolution whose weights are already packed.
#pragma once

#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu {

// In each run, `*packed` is the kernel as packed for the algorithm that the context forces, or null
// if that reads the plain one. Without `packed`, any algorithm packs for itself. The call has one
// member.
Plan plan_packed(const Call& call, const Context& context, bool ragged, const float* const* packed);

}  // namespace jaxops::cpu
