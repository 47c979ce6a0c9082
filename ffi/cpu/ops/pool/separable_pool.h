// Pooling one axis at a time, for few channels or long windows. See sliding.h.
#pragma once

#include "ffi/common/calls/pool.h"
#include "ffi/cpu/batch/row_partition.h"

namespace jaxops::cpu {

// About how long it takes on so many pixels, or infinity if it cannot serve the call.
double separable_cycles(const PoolCall& pool, double inputs, double outputs);

// For a slab with all the channels. `fallback` is given the rows whose maxima NaN leaves in doubt.
void pool_separably(const PoolCall& pool, const ImageSlice& slice,
                    const std::function<void(const ImageSlice&)>& fallback);

}  // namespace jaxops::cpu
