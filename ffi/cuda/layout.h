// Kernels that copy a tensor into another layout.
#pragma once

#include "ffi/common/calls/conv.h"
#include "ffi/cuda/runtime/op.h"

namespace jaxops::cuda {

// (count, rows, columns) -> (count, columns, rows)
void transpose(const Device& device, DataType type, const void* from, void* to, int64_t count,
               int64_t rows, int64_t columns);

// Pads and crops channels-last images: to[p] = from[p - shift], or zero outside `from`.
void reframe(const Device& device, const void* from, const Spatial& from_size, void* to,
             const Spatial& to_size, const Spatial& shift, int64_t images, int64_t pixel_bytes);

}  // namespace jaxops::cuda
