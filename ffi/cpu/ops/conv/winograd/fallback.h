// When Winograd falls back to direct convolution. It mixes a whole tile, so its rounding error
// follows the tile's largest values, and a NaN reaches all of it. These checks find the outputs
// that could depend on more than their own window.
#pragma once

#include <cmath>

#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

// Absolute values as integer bits, which keep their order and put NaN above infinity.
using Magnitudes = Mask<Vec<float>>;

JAXOPS_INLINE Magnitudes max_magnitude(Magnitudes magnitudes, Vec<float> value) {
  return max(magnitudes, bit_cast<Magnitudes>(value) & 0x7fffffff);
}

// Whether some output of a tile is not finite, or is far smaller than the tile's largest.
// `magnitudes` holds each output's maximum over channels. Outputs beyond the image count towards
// the largest, but are not themselves checked.
template <int kSide>
JAXOPS_INLINE bool tile_needs_fallback(const Magnitudes (&magnitudes)[kSide][kSide], int64_t rows,
                                       int64_t columns) {
  constexpr int32_t kInfinity = 0x7f800000, kSixteenTimes = 4 << 23;
  Magnitudes all{};
  unroll<kSide * kSide>([&](auto i)
                            JAXOPS_LAMBDA { all = max(all, magnitudes[i / kSide][i % kSide]); });
  const Magnitudes largest = max_lanes(all), least = largest - kSixteenTimes;
  bool falls_back = largest[0] >= kInfinity;
  unroll<kSide * kSide>([&](auto n) JAXOPS_LAMBDA {
    constexpr int i = n / kSide, j = n % kSide;
    if (__builtin_expect(!any_at_least(magnitudes[i][j], least), false))
      falls_back |= i < rows && j < columns;
  });
  return falls_back;
}

// Whether the kernel has a tap that is nearly zero, or holds only integer-like numbers. Such a
// kernel was written by hand, for exact results that the transforms' fractions would spoil.
bool kernel_needs_exact_results(const ConvProblem<float>& problem);

// Whether x and dy hold only integer-like numbers, so that the kernel gradient should be exact.
bool has_integer_like_operands(const ConvProblem<float>& problem);

// Whether some tap of a kernel gradient is far smaller than the sums that were mixed into it.
// `error_scale` is the root of the sum, over tiles, of (largest x * largest dy) squared.
bool kernel_grad_needs_fallback(const ConvProblem<float>& problem, double error_scale);

// Records for `backends()` that `fallbacks` of these `tiles` were computed directly.
void count_fallback_tiles(int64_t fallbacks, int64_t tiles);

}  // namespace jaxops::cpu
