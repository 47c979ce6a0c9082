// SIMD maximum and minimum with XLA's handling of NaN and signed zero, and compensated summation.
#pragma once

#include <limits>

#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {

template <typename V>
JAXOPS_INLINE Mask<V> bits_of(V value) {
  return bit_cast<Mask<V>>(value);
}

// All of a lane's bits but the sign.
template <typename V>
inline constexpr auto kMagnitudeBits = std::numeric_limits<Lane<Mask<V>>>::max();

// NaN if either is, and -0 is less than 0: a maximum is negative only if both are.
template <typename V>
JAXOPS_INLINE V maximum_of(V a, V b) {
  const V larger = a == a ? max(a, b) : a;
  return bit_cast<V>(bits_of(larger) & ((bits_of(a) & bits_of(b)) | kMagnitudeBits<V>));
}

template <typename V>
JAXOPS_INLINE V minimum_of(V a, V b) {
  const V smaller = a == a ? min(a, b) : a;
  return bit_cast<V>(bits_of(smaller) | ((bits_of(a) | bits_of(b)) & ~kMagnitudeBits<V>));
}

// Adds `partial` to `total`, and leaves the rounding error in `partial`, as Kahan's summation does.
template <typename V>
JAXOPS_INLINE void kahan_add(V& partial, V& total) {
  const V sum = total + partial, dropped = partial - (sum - total);
  partial = dropped - dropped == 0 ? dropped : V{};
  total = sum;
}

}  // namespace jaxops::cpu
