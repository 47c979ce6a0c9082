// Loads a vector's worth of bools.
#pragma once

#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {

// The first `count`, at most a vector's, and false after. Nothing past them is read.
template <typename T>
JAXOPS_INLINE Mask<Vec<T>> load_mask(const uint8_t* from, int64_t count) {
  typename VectorOf<uint8_t, kLanes<T>>::type bytes{};
  if (count >= kLanes<T>) {
    std::memcpy(&bytes, from, sizeof bytes);
  } else {
    for (int64_t i = 0; i < count; ++i) bytes[i] = from[i];
  }
  // GCC would widen them one by one.
#if JAXOPS_AVX512
  if constexpr (std::is_same_v<T, float>)
    return Mask<Vec<T>>(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(bytes))) > 0;
#elif JAXOPS_AVX2
  if constexpr (std::is_same_v<T, float>)
    return Mask<Vec<T>>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(bytes)))) > 0;
#endif
  return __builtin_convertvector(bytes, Mask<Vec<T>>) > 0;
}

}  // namespace jaxops::cpu
