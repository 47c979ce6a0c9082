// SIMD exp, log, tanh, sqrt and pow. float32 uses series good to a few units in the last place;
// float64 calls the C library lane by lane.
#pragma once

#include <cmath>

#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {

using Floats = Vec<float>;
using Doubles = Vec<double>;

template <typename V, typename Function>
JAXOPS_INLINE V by_lane(V x, Function function) {
  for (int i = 0; i < kLanes<Lane<V>>; ++i) x[i] = function(x[i]);
  return x;
}

template <typename V>
JAXOPS_INLINE V sqrt(V x) {
#if JAXOPS_AVX512
  if constexpr (std::is_same_v<V, Floats>) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif JAXOPS_AVX2
  if constexpr (std::is_same_v<V, Floats>) return _mm256_sqrt_ps(x);
#elif JAXOPS_NEON
  if constexpr (std::is_same_v<V, Floats>) return vsqrtq_f32(x);
#elif JAXOPS_VECTOR_BYTES == 16 && defined(__SSE2__)
  if constexpr (std::is_same_v<V, Floats>) return _mm_sqrt_ps(x);
#endif
  return by_lane(x, [](auto value) { return std::sqrt(value); });
}

namespace detail {

using Bits = Vec<uint32_t>;

// exp(x) = power * (1 + rest), where power is a power of two.
struct Exponential {
  Floats power, rest;
};

// For x from -88 to 88. At the low end the power is exactly 0.
template <bool kRough = false>
JAXOPS_INLINE Exponential split_exponential(Floats x) {
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 12582912.0f + 127;
  const Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Floats power = bit_cast<Floats>(bit_cast<Bits>(rounded) << 23);
  if constexpr (kRough) {
    const Floats r = x - n * 0.693147181f;
    return {power, ((r * 0.166627526f + 0.503942296f) * r + 1.0f) * r};
  }
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  const Floats r2 = r * r;
  const Floats high = (r * (1.0f / 5040) + 1.0f / 720) * r2 + (r * (1.0f / 120) + 1.0f / 24);
  const Floats series = high * r2 + (r * (1.0f / 6) + 0.5f);
  return {power, series * r2 + r};
}

}  // namespace detail

// Both are for x <= 88, and pass NaN through. A rough function is for a bfloat16 result: it errs by
// under a tenth of that type's rounding, in about two thirds of the time.
template <bool kRough = false>
JAXOPS_INLINE Floats exp(Floats x) {
  const auto [power, rest] = detail::split_exponential<kRough>(max(splat(-88.0f), x));
  return power * rest + power;
}

JAXOPS_INLINE Floats expm1(Floats x) {
  const auto [power, rest] = detail::split_exponential(max(splat(-30.0f), x));
  return power * rest + (power - 1.0f);
}

template <bool kRough = false>
JAXOPS_INLINE Floats tanh(Floats x) {
  using detail::Bits;
  const Bits sign = bit_cast<Bits>(x) & 0x80000000u;
  const Floats magnitude = min(splat(10.0f), bit_cast<Floats>(bit_cast<Bits>(x) ^ sign));
  const auto [power, rest] = detail::split_exponential<kRough>(magnitude + magnitude);
  const Floats grown = power * rest + (power - 1.0f);
  return bit_cast<Floats>(bit_cast<Bits>(grown / (grown + 2.0f)) | sign);
}

// For positive, normal, finite x.
JAXOPS_INLINE Floats log(Floats x) {
  using Integers = Vec<int32_t>;
  // x = 2^n * m with m within a factor of sqrt 2 of 1, and log m = 2 atanh((m - 1) / (m + 1)).
  const Integers n = bit_cast<Integers>(bit_cast<detail::Bits>(x) - 0x3f3504f3u) >> 23;
  const Floats m = bit_cast<Floats>(bit_cast<detail::Bits>(x) - (bit_cast<detail::Bits>(n) << 23));
  const Floats s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
  const Floats series =
      (((s2 * (2.0f / 9) + 2.0f / 7) * s2 + 2.0f / 5) * s2 + 2.0f / 3) * s2 + 2.0f;
  return __builtin_convertvector(n, Floats) * 0.693147181f + series * s;
}

template <typename M>
JAXOPS_INLINE bool all_lanes(M mask) {
#if JAXOPS_AVX2
  return _mm256_movemask_epi8(__m256i(mask)) == -1;
#elif JAXOPS_NEON
  return vminvq_u32(uint32x4_t(mask)) != 0;
#else
  return across_lanes(mask, [](M a, M b) JAXOPS_LAMBDA { return a & b; })[0];
#endif
}

JAXOPS_INLINE Floats pow(Floats x, float exponent) {
  const Floats logarithm = log(x) * exponent;
  constexpr float kMin = std::numeric_limits<float>::min(),
                  kMax = std::numeric_limits<float>::max();
  if (all_lanes((x >= kMin) & (x <= kMax) & (logarithm < 88.0f))) return exp(logarithm);
  return by_lane(x, [&](float value) { return std::pow(value, exponent); });
}

inline Doubles exp(Doubles x) {
  return by_lane(x, [](double value) { return std::exp(value); });
}
inline Doubles expm1(Doubles x) {
  return by_lane(x, [](double value) { return std::expm1(value); });
}
inline Doubles tanh(Doubles x) {
  return by_lane(x, [](double value) { return std::tanh(value); });
}
inline Doubles pow(Doubles x, double exponent) {
  return by_lane(x, [&](double value) { return std::pow(value, exponent); });
}

}  // namespace jaxops::cpu
