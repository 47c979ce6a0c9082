// Transposes a square matrix held in SIMD registers. Each step swaps the off-diagonal blocks of
// squares of one size, and the steps may come in any order.
#pragma once

#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {
namespace detail {

template <typename T, int kHalf, int... Index>
JAXOPS_INLINE void swap_blocks(Vec<T>& upper, Vec<T>& lower, std::integer_sequence<int, Index...>) {
  const Vec<T> a = upper, b = lower;
  upper = shuffle<(Index & kHalf ? kLanes<T> + Index - kHalf : Index)...>(a, b);
  lower = shuffle<(Index & kHalf ? kLanes<T> + Index : Index + kHalf)...>(a, b);
}

}  // namespace detail

// The large blocks go first, so the compiler drops most of the work if few rows are then read.
template <typename T, int kHalf = kLanes<T> / 2>
JAXOPS_INLINE void transpose(Vec<T>* rows) {
  unroll<kLanes<T>>([&](auto i) JAXOPS_LAMBDA {
    if constexpr ((i & kHalf) == 0) {
      detail::swap_blocks<T, kHalf>(rows[i], rows[i + kHalf],
                                    std::make_integer_sequence<int, kLanes<T>>());
    }
  });
  if constexpr (kHalf > 1) transpose<T, kHalf / 2>(rows);
}

// Reads only the first kGiven rows, a power of two, and leaves garbage in the lanes past that many.
template <typename T, int kGiven, int kHalf = 1>
JAXOPS_INLINE void transpose_first(Vec<T>* rows) {
  constexpr auto kEveryLane = std::make_integer_sequence<int, kLanes<T>>();
  unroll<(kHalf < kGiven ? kGiven : kHalf)>([&](auto i) JAXOPS_LAMBDA {
    if constexpr (kHalf >= kGiven) {
      rows[i + kHalf] = swap_lanes<kHalf>(rows[i], kEveryLane);
    } else if constexpr ((i & kHalf) == 0) {
      detail::swap_blocks<T, kHalf>(rows[i], rows[i + kHalf], kEveryLane);
    }
  });
  if constexpr (2 * kHalf < kLanes<T>) transpose_first<T, kGiven, 2 * kHalf>(rows);
}

}  // namespace jaxops::cpu
