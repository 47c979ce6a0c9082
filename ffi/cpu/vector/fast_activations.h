// Faster approximations of activations, for convolution epilogues, where the ones in activations.h
// can take longer than the convolution. Their error is a few units in the last place of their
// input.
#pragma once

#include "ffi/cpu/vector/activations.h"

namespace jaxops::cpu {

template <typename Function, typename V>
JAXOPS_INLINE V fast_value(const Function& function, V x) {
  return function.value(x);
}

#if JAXOPS_AVX512
JAXOPS_INLINE Floats fast_value(const Activations<float>::Silu&, Floats x) {
  constexpr __mmask16 kAll = 0xffff;
  const Floats exponent = x * -1.44269504f;
  const Floats fraction =
      _mm512_maskz_reduce_ps(kAll, exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  // A minimax fit to 2^fraction, in relative error.
  const Floats power = polynomial(fraction, 0.00186713048f, 0.00901702918f, 0.0557999142f,
                                  0.24016445f, 0.693151312f, 1.0f);
  const Floats divisor = Floats(_mm512_maskz_scalef_ps(kAll, power, exponent)) + 1.0f;
  const Floats rough = _mm512_maskz_rcp14_ps(kAll, divisor);
  // One Newton step. An infinite divisor makes it NaN, which the minimum drops.
  const Floats error = _mm512_maskz_min_ps(kAll, 1.0f - divisor * rough, splat(1.0f));
  return x * (rough * error + rough);
}
#else
JAXOPS_INLINE Floats fast_value(const Activations<float>::Silu&, Floats x) {
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 12582912.0f + 127;
  // At the upper bound the scale is infinite, and at the lower one it is 0.
  const Floats exponent = min(max(x * -1.44269504f, splat(-127.0f)), splat(128.0f));
  const Floats rounded = exponent + kRounder;
  const Floats scale = bit_cast<Floats>(bit_cast<detail::Bits>(rounded) << 23);
  // A minimax fit to 2^fraction, in relative error.
  const Floats power = polynomial(exponent - (rounded - kRounder), 0.00132647272f, 0.00967151281f,
                                  0.0555073374f, 0.240222421f, 0.693146978f, 1.0f);
  return x / (power * scale + 1.0f);
}
#endif

}  // namespace jaxops::cpu
