// Output size and padding of a sliding window along one axis. jaxops/_core/window.py has the same
// formulas.
#pragma once

#include "ffi/common/arithmetic.h"

namespace jaxops {

enum class Padding { kExplicit, kSame, kSameLower, kCentered, kPaddleLite };

struct WindowAxis {
  int64_t taps = 1, stride = 1, dilation = 1;
  Padding padding = Padding::kExplicit;
  int64_t low = 0, high = 0;
  bool ceil_mode = false;

  JAXOPS_HOST_DEVICE int64_t extent() const { return (taps - 1) * dilation + 1; }

  // For ragged batches, where an empty image stays empty.
  JAXOPS_HOST_DEVICE int64_t output_size(int64_t size) const {
    if (size <= 0) return 0;
    if (padding != Padding::kExplicit) return ceil_div(size, stride);
    const int64_t room = size + low + high - extent();
    return not_negative((ceil_mode ? ceil_div(room, stride) : floor_div(room, stride)) + 1);
  }

  JAXOPS_HOST_DEVICE int64_t low_padding(int64_t size) const {
    if (padding == Padding::kExplicit) return low;
    if (padding == Padding::kCentered) return extent() / 2;
    if (padding == Padding::kPaddleLite) return ((stride - 1) * size + extent() - 1) / 2;
    const int64_t total = not_negative((output_size(size) - 1) * stride + extent() - size);
    return padding == Padding::kSame ? total / 2 : total - total / 2;
  }
};

}  // namespace jaxops
