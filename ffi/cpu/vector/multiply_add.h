// The multiply-add of a matrix product's inner loop.
#pragma once

#include <array>

#include "ffi/cpu/vector/storage.h"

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

// Whether this library has the CPU's instruction for pairs, AVX512-BF16's or Arm's BFDOT, which
// only some CPUs of its kind run. Any other library has a slow stand-in, for tests.
#if JAXOPS_NEON && defined(__linux__) && !defined(__clang__)
#define JAXOPS_BFDOT 1
#endif
#if JAXOPS_AVX512 || JAXOPS_BFDOT
inline constexpr bool kHasPairInstruction = true;
#else
inline constexpr bool kHasPairInstruction = false;
#endif

// Rounds as VDPBF16PS does: the upper halves first, to nearest, with subnormals flushed.
[[gnu::noinline]] inline Vec<float> stand_in_for_pairs(Vec<float> sum, Vec<uint32_t> pairs,
                                                       uint32_t factors) {
  const auto flushed = [](auto value) JAXOPS_LAMBDA {
    const auto bits = bit_cast<Vec<uint32_t>>(value);
    return bit_cast<Vec<float>>(bits & 0x7f800000u ? bits : bits & 0x80000000u);
  };
  sum =
      flushed(flushed(sum) + flushed(pairs & 0xffff0000u) * flushed(splat(factors & 0xffff0000u)));
  return flushed(sum + flushed(pairs << 16) * flushed(splat(factors << 16)));
}

// As `multiply_add`, where each lane of `vector` and `factors` holds two bfloat16 values.
template <int kLane = 0, typename Factors>
JAXOPS_INLINE Vec<float> multiply_add_pairs(Vec<float> sum, Vec<float> vector, Factors factors) {
#if JAXOPS_AVX512
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(vector), "v"(splat(bit_cast<uint32_t>(factors))));
  return sum;
#elif JAXOPS_BFDOT
  asm(".arch_extension bf16\n\tbfdot %0.4s, %1.8h, %2.2h[%3]"
      : "+w"(sum)
      : "w"(vector), "w"(factors), "i"(kLane));
  return sum;
#else
  const auto words = bit_cast<std::array<uint32_t, sizeof factors / 4>>(factors);
  return stand_in_for_pairs(sum, bit_cast<Vec<uint32_t>>(vector), words[kLane]);
#endif
}

// Rounds to bfloat16, on a CPU that multiplies pairs. AVX512-BF16 takes one instruction for that,
// which flushes subnormals.
JAXOPS_INLINE detail::Halves narrow_for_pairs(Vec<float> value) {
#if JAXOPS_AVX512
  detail::Halves halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(value));
  return halves;
#else
  return detail::narrow(BFloat16{}, value);
#endif
}

// The same for two vectors, whose values in order then make the pairs of one.
JAXOPS_INLINE Vec<float> round_to_pairs(Vec<float> first, Vec<float> second) {
#if JAXOPS_AVX512
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(first) : "v"(first), "v"(second));
  return first;
#else
  return bit_cast<Vec<float>>(std::array{narrow_for_pairs(first), narrow_for_pairs(second)});
#endif
}

}  // namespace jaxops::cpu
