// Plans a forward convolution whose weights are already packed.
#pragma once

#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu {

// How a call's kernel is given. By default it is plain, and any algorithm packs it for itself.
struct Prepacking {
  // In each run, the kernel as packed for the algorithm that the context forces.
  const float* const* packed = nullptr;
  bool in_panels = false;  // as in `Layer`

  const float* data() const { return packed ? *packed : nullptr; }
};

// The call has one member. The plan has no cycles if no algorithm serves it.
Plan plan_packed(const Call& call, const Context& context, bool ragged, Prepacking kernel);

}  // namespace jaxops::cpu
