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
#endif

}  // namespace jaxops::cpu
