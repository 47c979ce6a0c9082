// The multiply-add of a matrix product's inner loop.
#pragma once

#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {

// Whether the CPU multiplies by any one lane of a register, so that one load serves several steps.
#if JAXOPS_NEON
inline constexpr bool kByLane = true;
#else
inline constexpr bool kByLane = false;
#endif

// sum + vector * factors[kLane], where `factors` is a vector, or a single value as lane 0.
template <int kLane = 0, typename V, typename Factors>
JAXOPS_INLINE V multiply_add(V sum, V vector, Factors factors) {
#if JAXOPS_NEON
  if constexpr (std::is_same_v<Lane<V>, float>) {
    asm("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sum) : "w"(vector), "w"(factors), "i"(kLane));
  } else {
    asm("fmla %0.2d, %1.2d, %2.d[%3]" : "+w"(sum) : "w"(vector), "w"(factors), "i"(kLane));
  }
  return sum;
#else
  return sum + splat(factors) * vector;
#endif
}

}  // namespace jaxops::cpu
