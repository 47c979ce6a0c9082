// A convolution's epilogue: the bias, residual and activation, applied while its sums are in cache.
#pragma once

#include <cmath>

#include "ffi/common/calls/activation.h"
#include "ffi/cpu/runtime/workers.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {

// The initial value of a sum that starts from its bias. Adding 0 turns -0 into 0, as it would in a
// sum that starts from 0.
template <typename V>
JAXOPS_INLINE V sum_from(V bias) {
  return bias + V{};
}

template <typename T>
struct Epilogue {
  const T* bias = nullptr;
  Stored<T> residual;
  Activation activation;

  bool empty() const { return !bias && !residual && activation.kind == Activation::kIdentity; }
  Epilogue without_bias() const { return {nullptr, residual, activation}; }

  // Depthwise kernels apply a clamp to [low, high] in their registers, and leave any other
  // activation to `without_clamp`.
  float low() const { return activation.clamps() ? 0 : -INFINITY; }
  float high() const { return activation.kind == Activation::kRelu6 ? 6 : INFINITY; }
  Epilogue without_clamp() const {
    return {nullptr, nullptr, activation.clamps() ? Activation{} : activation};
  }

  // Where the sums go: `count` pixels of `target`, each of `width` channels, `step` apart.
  struct PixelRange {
    Stored<T> target;
    int64_t width, first, count, step;
    Range channels;
  };

  // `sums` holds a row of the span's channels for each pixel, `pitch` apart.
  void apply(const PixelRange& span, const T* sums, int64_t pitch) const;

  // Only for a target that does not convert.
  void apply_in_place(const PixelRange& span) const {
    if (empty()) return;
    apply(span, span.target.wide() + span.first * span.width + span.channels.begin,
          span.step * span.width);
  }

 private:
  void apply_converting(const PixelRange& span, const T* sums, int64_t pitch) const;
};

}  // namespace jaxops::cpu
