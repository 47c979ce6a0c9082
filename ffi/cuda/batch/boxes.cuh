// The loop shared by pooling, resizing and their transposes, in which each output pixel gathers a
// box of input pixels. No two threads write one value.
#pragma once

#include "ffi/cuda/batch/chunks.cuh"

namespace jaxops::cuda {

struct Box {
  int32_t begin[3], end[3];

  // `span(axis)` gives the positions along an axis, which may reach past the image.
  template <typename Span>
  JAXOPS_DEVICE Box(const Place& image, Span span) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const auto wanted = span(axis);
      begin[axis] = int32_t(smaller<int64_t>(not_negative(wanted.begin), image.size[axis]));
      end[axis] = int32_t(smaller<int64_t>(not_negative(wanted.end), image.size[axis]));
    }
  }

  JAXOPS_DEVICE int32_t pixels() const {
    uint32_t count = 1;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) count *= uint32_t(not_negative(end[axis] - begin[axis]));
    return int32_t(count);
  }

  // Runs `body(pixel in the image, its position)`, in memory order.
  template <typename Body>
  JAXOPS_DEVICE void for_pixels(const Place& image, Body body) const {
    if (pixels() == 0) return;
#pragma unroll 1
    for (int32_t i = begin[0]; i < end[0]; ++i) {
#pragma unroll 1
      for (int32_t j = begin[1]; j < end[1]; ++j) {
        const int32_t line = (i * image.size[1] + j) * image.size[2];
#pragma unroll 1
        for (int32_t k = begin[2]; k < end[2]; ++k) body(line + k, Position{{i, j, k}});
      }
    }
  }
};

}  // namespace jaxops::cuda
