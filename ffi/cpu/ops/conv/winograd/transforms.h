// The transforms of Winograd's minimal filtering, F(m x m, r x r): m * m outputs from n * n
// products, where n = m + r - 1.
//
// Along one axis, with E_k evaluating a polynomial of k coefficients at the n points, S scaling
// each point by its Lagrange denominator, and B holding the Lagrange numerators' coefficients:
//
//   y = E_m^T [(S E_r w) * (B x)]          dw = E_r^T S [(E_m dy) * (B x)]
//
// The points are 0, pairs +-p, and infinity. For n = 6, p = 5/8 and 3/2 round several times less
// than the usual 1 and 2, at no cost where there is a fused multiply-add.
#pragma once

#include "ffi/cpu/vector/math.h"

namespace jaxops::cpu {

// The interpolation points for n = 4 and 6.
template <int kPoints>
struct WinogradPoints {
  static_assert(kPoints == 4 || kPoints == 6);

  static constexpr int kPairs = kPoints / 2 - 1;
  static constexpr float kA = kPoints == 4 ? 1 : 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;

  static constexpr float power(int pair, int exponent) {
    return exponent == 0 ? 1 : (pair == 0 ? kA : kB) * power(pair, exponent - 1);
  }

  static constexpr double scale(int point) {
    if (point == kPoints - 1) return 1;
    if (kPoints == 4) return point == 0 ? -1 : 0.5;
    return 1 / double(point == 0  ? kA2 * kB2
                      : point < 3 ? 2 * kA2 * (kA2 - kB2)
                                  : 2 * kB2 * (kB2 - kA2));
  }

  // The weight of coefficient `k` in a pair's value, times the pair's S if kScaled.
  template <bool kScaled>
  static constexpr float weight(int pair, int k) {
    return float(power(pair, k) * (kScaled ? scale(1 + 2 * pair) : 1));
  }
};

// B
template <int kPoints>
struct InputTransform {
  static constexpr float kA = WinogradPoints<kPoints>::kA, kB = WinogradPoints<kPoints>::kB;
  static constexpr float kA2 = kA * kA, kB2 = kB * kB;
  static constexpr int kIn = kPoints, kOut = kPoints;
  JAXOPS_INLINE static void apply(const Floats* x, Floats* out) {
    if constexpr (kPoints == 4) {
      out[0] = x[2] - x[0];
      out[1] = x[2] + x[1];
      out[2] = x[2] - x[1];
      out[3] = x[3] - x[1];
    } else {
      const Floats even_a = x[4] - kB2 * x[2], odd_a = x[3] - kB2 * x[1];
      const Floats even_b = x[4] - kA2 * x[2], odd_b = x[3] - kA2 * x[1];
      out[0] = x[4] - (kA2 + kB2) * x[2] + kA2 * kB2 * x[0];
      out[1] = even_a + kA * odd_a;
      out[2] = even_a - kA * odd_a;
      out[3] = even_b + kB * odd_b;
      out[4] = even_b - kB * odd_b;
      out[5] = x[5] - (kA2 + kB2) * x[3] + kA2 * kB2 * x[1];
    }
  }
};

// E, or S E. In the kernel gradient, dy takes the filter's place.
template <int kPoints, int kTerms, bool kScaled>
struct FilterTransform {
  using Points = WinogradPoints<kPoints>;
  static constexpr int kPairs = Points::kPairs;
  static constexpr int kIn = kTerms, kOut = kPoints;
  JAXOPS_INLINE static void apply(const Floats* c, Floats* out) {
    out[0] = c[0] * float(kScaled ? Points::scale(0) : 1);
    unroll<kPairs>([&](auto pair) JAXOPS_LAMBDA {
      constexpr int kPair = decltype(pair)::value;
      constexpr float kFirst = Points::template weight<kScaled>(kPair, 0),
                      kSecond = Points::template weight<kScaled>(kPair, 1);
      Floats even = c[0] * kFirst, odd = c[1];
      unroll<kTerms - 2>([&](auto i) JAXOPS_LAMBDA {
        constexpr int kTerm = decltype(i)::value + 2;
        constexpr float kEven = Points::template weight<kScaled>(kPair, kTerm),
                        kOdd = Points::power(kPair, kTerm - 1);
        if constexpr (kTerm % 2 == 0) even += c[kTerm] * kEven;
        if constexpr (kTerm % 2 == 1) odd += c[kTerm] * kOdd;
      });
      out[1 + 2 * kPair] = even + odd * kSecond;
      out[2 + 2 * kPair] = even - odd * kSecond;
    });
    out[kPoints - 1] = c[kTerms - 1];
  }
};

// E^T, or E^T S
template <int kPoints, int kTerms, bool kScaled>
struct OutputTransform {
  using Points = WinogradPoints<kPoints>;
  static constexpr int kPairs = Points::kPairs;
  static constexpr int kIn = kPoints, kOut = kTerms;
  JAXOPS_INLINE static void apply(const Floats* values, Floats* out) {
    Floats sums[kPairs], differences[kPairs];
    unroll<kPairs>([&](auto pair) JAXOPS_LAMBDA {
      sums[pair] = values[1 + 2 * pair] + values[2 + 2 * pair];
      differences[pair] = values[1 + 2 * pair] - values[2 + 2 * pair];
    });
    unroll<kTerms>([&](auto k) JAXOPS_LAMBDA {
      constexpr int kTerm = decltype(k)::value;
      const Floats* parts = kTerm % 2 ? differences : sums;
      constexpr float kFirst = Points::template weight<kScaled>(0, kTerm),
                      kSecond = Points::template weight<kScaled>(1, kTerm);
      Floats total = parts[0] * kFirst;
      if constexpr (kTerm == 0) total += values[0] * float(kScaled ? Points::scale(0) : 1);
      if constexpr (kTerm == kTerms - 1) total += values[kPoints - 1];
      if constexpr (kPairs == 2) total += parts[1] * kSecond;
      out[kTerm] = total;
    });
  }
};

// For n = 5 the points are 0, +-1, 1/2 and infinity. With 1/2 unpaired, no two share a scale.
inline constexpr float kFivePointScales[] = {2, 1, -1.f / 3, -8.f / 3, 1};

template <>
struct InputTransform<5> {
  static constexpr int kIn = 5, kOut = 5;
  JAXOPS_INLINE static void apply(const Floats* x, Floats* out) {
    const Floats high = x[3] - 0.5f * x[2], low = x[2] - 0.5f * x[1];
    out[0] = high - (x[1] - 0.5f * x[0]);
    out[1] = high + low;
    out[2] = high - low;
    out[3] = x[3] - x[1];
    out[4] = (x[4] - 0.5f * x[3]) - low;
  }
};

template <int kTerms, bool kScaled>
struct FilterTransform<5, kTerms, kScaled> {
  static constexpr int kIn = kTerms, kOut = 5;
  JAXOPS_INLINE static void apply(const Floats* c, Floats* out) {
    Floats even = c[0], odd = c[1], half = c[kTerms - 1];
    if constexpr (kTerms > 2) even += c[2];
    if constexpr (kTerms > 3) odd += c[3];
    unroll<kTerms - 1>([&](auto i) JAXOPS_LAMBDA { half = c[kTerms - 2 - i] + 0.5f * half; });
    const Floats values[] = {c[0], even + odd, even - odd, half, c[kTerms - 1]};
    unroll<5>([&](auto i) JAXOPS_LAMBDA {
      out[i] = kScaled ? values[i] * kFivePointScales[i] : values[i];
    });
  }
};

template <int kTerms, bool kScaled>
struct OutputTransform<5, kTerms, kScaled> {
  static constexpr int kIn = 5, kOut = kTerms;
  JAXOPS_INLINE static void apply(const Floats* given, Floats* out) {
    Floats values[5];
    unroll<5>([&](auto i) JAXOPS_LAMBDA {
      values[i] = kScaled ? given[i] * kFivePointScales[i] : given[i];
    });
    const Floats sum = values[1] + values[2], difference = values[1] - values[2];
    unroll<kTerms>([&](auto k) JAXOPS_LAMBDA {
      out[k] = (k % 2 ? difference : sum) + values[3] * (1.f / (1 << k));
    });
    out[0] += values[0];
    out[kTerms - 1] += values[4];
  }
};

// Applies a transform along both axes, from `get(row, column)` to `put(row, column, value)`.
template <typename Transform, typename Get, typename Put>
JAXOPS_INLINE void transform_square(Get&& get, Put&& put) {
  constexpr int kIn = Transform::kIn, kOut = Transform::kOut;
  Floats half[kOut][kIn];
  unroll<kIn>([&](auto j) JAXOPS_LAMBDA {
    Floats in[kIn], out[kOut];
    unroll<kIn>([&](auto i) JAXOPS_LAMBDA { in[i] = get(i, j); });
    Transform::apply(in, out);
    unroll<kOut>([&](auto i) JAXOPS_LAMBDA { half[i][j] = out[i]; });
  });
  unroll<kOut>([&](auto i) JAXOPS_LAMBDA {
    Floats out[kOut];
    Transform::apply(half[i], out);
    unroll<kOut>([&](auto j) JAXOPS_LAMBDA { put(i, j, out[j]); });
  });
}

}  // namespace jaxops::cpu
