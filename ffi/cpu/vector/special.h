// SIMD exp, log, logistic and erf for the full range of inputs, infinities and NaN included. In
// float32, subnormal results may be 0. float64 calls the C library lane by lane.
#pragma once

#include "ffi/cpu/vector/math.h"

namespace jaxops::cpu {

JAXOPS_INLINE Floats abs(Floats x) {
  return bit_cast<Floats>(bit_cast<detail::Bits>(x) & 0x7fffffffu);
}

// `magnitude` has no sign of its own.
JAXOPS_INLINE Floats with_sign_of(Floats x, Floats magnitude) {
  using detail::Bits;
  return bit_cast<Floats>(bit_cast<Bits>(magnitude) | (bit_cast<Bits>(x) & 0x80000000u));
}

// The coefficients start with the highest power's.
template <typename... Rest>
JAXOPS_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats sum = splat(first);
  ((sum = sum * x + rest), ...);
  return sum;
}

// The part of x above 88 goes into a second factor, so the product overflows only if exp(x) does.
template <bool kRough = false>
JAXOPS_INLINE Floats unbounded_exp(Floats x) {
  const Floats within = exp<kRough>(min(splat(88.0f), x));
  if (all_lanes(x <= 88.0f)) return within;
  return x > 88.0f ? within * exp(min(splat(2.0f), x - 88.0f)) : within;
}

JAXOPS_INLINE Floats unbounded_expm1(Floats x) {
  const Floats within = expm1(min(splat(88.0f), x));
  if (all_lanes(x <= 88.0f)) return within;
  return x > 88.0f ? unbounded_exp(x) : within;
}

JAXOPS_INLINE Floats unbounded_log(Floats x) {
  using Limits = std::numeric_limits<float>;
  const Floats unusual = x == 0  ? splat(-Limits::infinity())
                         : x < 0 ? splat(Limits::quiet_NaN())
                                 : x;
  const Mask<Floats> tiny = x < Limits::min();
  const Floats usual = log(tiny ? x * 0x1p24f : x) - (tiny ? splat(16.6355323f) : Floats{});
  return ((x > 0) & (x <= Limits::max())) ? usual : unusual;
}

// The quotient makes up for what rounding 1 + x lost.
JAXOPS_INLINE Floats log1p(Floats x) {
  const Floats sum = x + 1.0f, kept = sum - 1.0f;
  return ((kept == 0) | (x == std::numeric_limits<float>::infinity()))
             ? x
             : unbounded_log(sum) * (x / kept);
}

template <bool kRough = false>
JAXOPS_INLINE Floats logistic(Floats x) {
  const Floats small = exp<kRough>(-abs(x));
  return (x < 0 ? small : splat(1.0f)) / (small + 1.0f);
}

// The polynomials of both are least-squares fits to the relative error, at Chebyshev points.
template <bool kRough = false>
JAXOPS_INLINE Floats erfc(Floats x) {
  const Floats t = 2.0f / (min(splat(10.0f), abs(x)) + 2.0f);
  const Floats scaled =
      kRough ? polynomial(t, -0.0572693915f, -0.0116476491f, 0.306383062f, 0.187463216f,
                          0.293780697f, 0.281264495f)
             : polynomial(t, -0.0601087064f, 0.289446115f, -0.496829569f, 0.288515151f,
                          -0.0333990194f, 0.205360427f, 0.242479384f, 0.282453835f, 0.282082349f);
  const Floats tail = exp<kRough>(-(x * x)) * (t * scaled);
  return x < 0 ? 2.0f - tail : tail;
}

JAXOPS_INLINE Floats erf(Floats x) {
  const Floats near = x * polynomial(x * x, -0.000562539615f, 0.00491602346f, -0.0267099496f,
                                     0.112801306f, -0.37612319f, 1.12837911f);
  return abs(x) < 1.0f ? near : with_sign_of(x, 1.0f - erfc(abs(x)));
}

inline Doubles logistic(Doubles x) { return 1.0 / (exp(-x) + 1.0); }
inline Doubles erfc(Doubles x) {
  return by_lane(x, [](double value) { return std::erfc(value); });
}

}  // namespace jaxops::cpu
