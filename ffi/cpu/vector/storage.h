// bfloat16 and float16 as storage types. They load and store as float32 vectors, so one kernel
// serves all types.
#pragma once

#include "ffi/cpu/vector/simd.h"
#include "ffi/cpu/vector/stored.h"

namespace jaxops::cpu {

// The type in which values stored as S are computed.
template <typename S>
using Wide = std::conditional_t<std::is_same_v<S, double>, double, float>;

namespace detail {

using Halves = VectorOf<uint16_t, kLanes<float>>::type;
using Words = Vec<uint32_t>;

JAXOPS_INLINE Vec<float> widen(BFloat16, Halves halves) {
#if JAXOPS_NEON
  return vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
#elif JAXOPS_AVX2
  // The broadcast is part of the load, so this takes one instruction where a shift takes two.
  const __m256i places = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                           0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  return Vec<float>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(halves)), places));
#elif JAXOPS_AVX512
  return Vec<float>(Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves))) << 16);
#else
  return bit_cast<Vec<float>>(__builtin_convertvector(halves, Words) << 16);
#endif
}

// The nearest bfloat16, in each word's upper half.
JAXOPS_INLINE Words round_upper_halves(Vec<float> value) {
  const Words bits = bit_cast<Words>(value);
  return (bits + 0x7fffu + ((bits >> 16) & 1u)) | Words(value != value);
}

JAXOPS_INLINE Halves narrow(BFloat16, Vec<float> value) {
  const Words words = round_upper_halves(value) >> 16;
#if JAXOPS_AVX2
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)),
                                 _mm256_extracti128_si256(__m256i(words), 1)));
#else
  return __builtin_convertvector(words, Halves);
#endif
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

template <typename S>
JAXOPS_INLINE Halves load_halves(const S* from, int64_t count) {
  Halves halves{};
  if (count >= kLanes<float>) {
    std::memcpy(&halves, from, sizeof halves);
    return halves;
  }
#if JAXOPS_AVX512
  return Halves(_mm256_maskz_loadu_epi16((1 << count) - 1, from));
#else
  std::memcpy(&halves, from, count * sizeof(S));
  return halves;
#endif
}

template <typename S>
JAXOPS_INLINE void store_halves(S* to, Halves halves, int64_t count) {
  if (count >= kLanes<float>) return void(std::memcpy(to, &halves, sizeof halves));
#if JAXOPS_AVX512
  _mm256_mask_storeu_epi16(to, (1 << count) - 1, __m256i(halves));
#else
  std::memcpy(to, &halves, count * sizeof(S));
#endif
}

}  // namespace detail

// The nearest values that the 16-bit type S holds.
template <typename S>
JAXOPS_INLINE Vec<float> round_to(Vec<float> value) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    return bit_cast<Vec<float>>(detail::round_upper_halves(value) & 0xffff0000u);
  } else {
    return detail::widen(S{}, detail::narrow(S{}, value));
  }
}

// As `load` and `store`, for any storage type.
template <typename S>
JAXOPS_INLINE Vec<Wide<S>> read(const S* from, int64_t count) {
  if constexpr (sizeof(S) == 2) {
    return detail::widen(S{}, detail::load_halves(from, count));
  } else {
    return load(from, count);
  }
}

template <typename S>
JAXOPS_INLINE void write(S* to, Vec<Wide<S>> value, int64_t count) {
  if constexpr (sizeof(S) == 2) {
    detail::store_halves(to, detail::narrow(S{}, value), count);
  } else {
    store(to, value, count);
  }
}

template <typename S>
JAXOPS_INLINE Vec<float> read(const RoundedTo<S>* from, int64_t count) {
  return round_to<S>(load(&from->value, count));
}

template <typename S>
JAXOPS_INLINE void write(RoundedTo<S>* to, Vec<float> value, int64_t count) {
  store(&to->value, round_to<S>(value), count);
}

// Calls `function(S{})` for the storage type of a float `type`.
template <typename Function>
auto with_storage_type(DataType type, Function&& function) {
  if (type == DataType::kBFloat16) return function(BFloat16{});
  if (type == DataType::kFloat16) return function(Float16{});
  return type == DataType::kFloat64 ? function(double{}) : function(float{});
}

}  // namespace jaxops::cpu
