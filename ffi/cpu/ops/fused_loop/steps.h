// The elementwise operations of a fused loop, each run on a tile of values that is in L1.
#pragma once

#include "ffi/common/calls/fused_loop.h"

namespace jaxops::cpu {

// `size` is a whole number of vectors. The result may be one of the inputs.
using StepKernel = void (*)(float* result, const float* a, const float* b, const float* c,
                            const float* d, int64_t size);

StepKernel kernel_of(FusedLoopCall::Operation operation);

}  // namespace jaxops::cpu
