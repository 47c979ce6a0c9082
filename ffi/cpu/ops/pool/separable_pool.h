// Separable pooling: one axis at a time, for few channels or long windows. See sliding.h.
#pragma once

#include "ffi/common/calls/pool.h"
#include "ffi/cpu/batch/row_partition.h"

namespace jaxops::cpu {

// The estimated cycles for so many pixels, or infinity if it does not support the call.
double separable_cycles(const PoolCall& pool, double inputs, double outputs);

// The slice must have all the channels. `fallback` runs on the rows of a max gradient that hold
// NaN.
void pool_separably(const PoolCall& pool, const ImageSlice& slice,
                    const std::function<void(const ImageSlice&)>& fallback);

}  // namespace jaxops::cpu
