// bfloat16 and float16 as storage types. They load and store as float32 vectors, so one kernel
// serves all types.
#pragma once

#include "ffi/common/call.h"
#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// The type in which values stored as S are computed.
template <typename S>
using Wide = std::conditional_t<sizeof(S) == 2, float, S>;

namespace detail {

using Halves = VectorOf<uint16_t, kLanes<float>>::type;
using Words = Vec<uint32_t>;

JAXOPS_INLINE Vec<float> widen(BFloat16, Halves halves) {
#if JAXOPS_NEON
  return vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
#else
  return bit_cast<Vec<float>>(__builtin_convertvector(halves, Words) << 16);
#endif
}

JAXOPS_INLINE Halves narrow(BFloat16, Vec<float> value) {
  const Words bits = bit_cast<Words>(value);
  const Words to_even = bits + 0x7fffu + ((bits >> 16) & 1u);
  return __builtin_convertvector((value == value ? to_even : bits | 0x400000u) >> 16, Halves);
}

JAXOPS_INLINE Vec<float> widen(Float16, Halves halves) {
#if JAXOPS_AVX512
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
#elif JAXOPS_AVX2
  return _mm256_cvtph_ps(__m128i(halves));
#elif JAXOPS_NEON
  return vcvt_f32_f16(vreinterpret_f16_u16(halves));
#else
  const Words bits = __builtin_convertvector(halves, Words), magnitude = bits & 0x7fffu;
  const Words normal = (magnitude << 13) + (112u << 23), special = (magnitude << 13) | 0x7f800000u;
  const Words tiny = bit_cast<Words>(__builtin_convertvector(magnitude, Vec<float>) * 0x1p-24f);
  const Words wide = magnitude < 0x400u ? tiny : magnitude < 0x7c00u ? normal : special;
  return bit_cast<Vec<float>>(wide | (bits ^ magnitude) << 16);
#endif
}

JAXOPS_INLINE Halves narrow(Float16, Vec<float> value) {
#if JAXOPS_AVX512
  return Halves(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif JAXOPS_AVX2
  return Halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif JAXOPS_NEON
  return vreinterpret_u16_f16(vcvt_f16_f32(value));
#else
  const Words bits = bit_cast<Words>(value), magnitude = bits & 0x7fffffffu;
  // The unit in the last place of 0.5 is the smallest float16, so this sum does the rounding.
  const Words tiny = bit_cast<Words>(bit_cast<Vec<float>>(magnitude) + 0.5f) - 0x3f000000u;
  const Words normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  const Words special = magnitude > 0x7f800000u ? splat(0x7e00u) : splat(0x7c00u);
  const Words half = magnitude < 113u << 23 ? tiny : magnitude < 143u << 23 ? normal : special;
  return __builtin_convertvector(half | (bits ^ magnitude) >> 16, Halves);
#endif
}

}  // namespace detail

// As `load` and `store`, for any storage type.
template <typename S>
JAXOPS_INLINE Vec<Wide<S>> read(const S* from, int64_t count) {
  if constexpr (sizeof(S) == 2) {
    detail::Halves halves{};
    if (count >= kLanes<float>) {
      std::memcpy(&halves, from, sizeof halves);
    } else {
      std::memcpy(&halves, from, count * sizeof(S));
    }
    return detail::widen(S{}, halves);
  } else {
    return load(from, count);
  }
}

template <typename S>
JAXOPS_INLINE void write(S* to, Vec<Wide<S>> value, int64_t count) {
  if constexpr (sizeof(S) == 2) {
    const detail::Halves halves = detail::narrow(S{}, value);
    std::memcpy(to, &halves, count >= kLanes<float> ? sizeof halves : count * sizeof(S));
  } else {
    store(to, value, count);
  }
}

// Calls `function(S{})` for the storage type of a float `type`.
template <typename Function>
auto with_storage_type(DataType type, Function&& function) {
  if (type == DataType::kBFloat16) return function(BFloat16{});
  if (type == DataType::kFloat16) return function(Float16{});
  return type == DataType::kFloat64 ? function(double{}) : function(float{});
}

}  // namespace jaxops::cpu
