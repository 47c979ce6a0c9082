// Winograd mixes a whole tile, so its rounding error follows the tile's largest values, and a NaN
// reaches all of it. An output must depend on its own window alone. These checks find where that
// could fail, and the direct algorithm runs there instead.
#pragma once

#include <cmath>

#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

// The bits of absolute values. They order as integers do, with NaN above infinity.
using Sizes = Mask<Vec<float>>;

JAXOPS_INLINE Sizes larger(Sizes sizes, Vec<float> value) {
  return max(sizes, bit_cast<Sizes>(value) & 0x7fffffff);
}

// Whether some real output of a tile is not finite, or is far smaller than the tile's largest.
// `sizes` holds each output's largest channels, and those beyond the image count as neighbours.
template <int kSide>
JAXOPS_INLINE bool is_doubtful(const Sizes (&sizes)[kSide][kSide], int64_t rows, int64_t columns) {
  constexpr int32_t kInfinity = 0x7f800000, kSixteenTimes = 4 << 23;
  Sizes all{};
  unroll<kSide * kSide>([&](auto i) JAXOPS_LAMBDA { all = max(all, sizes[i / kSide][i % kSide]); });
  const Sizes largest = max_lanes(all), least = largest - kSixteenTimes;
  bool doubtful = largest[0] >= kInfinity;
  unroll<kSide * kSide>([&](auto n) JAXOPS_LAMBDA {
    constexpr int i = n / kSide, j = n % kSide;
    if (__builtin_expect(!any_at_least(sizes[i][j], least), false))
      doubtful |= i < rows && j < columns;
  });
  return doubtful;
}

// Whether the kernel has a tap that is all but zero, or holds only such numbers as integers.
// Whoever made it counts on exact results, which the transform's fractions would spoil.
bool is_hand_made(const Problem<float>& problem);

// Whether both operands of a kernel gradient hold only such numbers, so that it is a count.
bool is_count(const Problem<float>& problem);

// Whether some tap of a kernel gradient is far smaller than the sums that were mixed into it.
// `mixed` is the root of the sum, over tiles, of (largest x * largest dy) squared.
bool is_doubtful_gradient(const Problem<float>& problem, double mixed);

// For `backends()`: of `tiles` tiles, the direct algorithm ran on `redone`.
void count_tiles_redone(int64_t redone, int64_t tiles);

}  // namespace jaxops::cpu
