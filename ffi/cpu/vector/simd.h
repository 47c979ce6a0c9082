// Portable SIMD types and operations, on the compiler's vector extensions. Kernels are written once
// against these, and the few intrinsics that pay stay in this folder.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if JAXOPS_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define JAXOPS_AVX512 1
#elif JAXOPS_VECTOR_BYTES == 32 && defined(__AVX2__)
#define JAXOPS_AVX2 1
#elif JAXOPS_VECTOR_BYTES == 16 && defined(__aarch64__)
#define JAXOPS_NEON 1
#endif

#define JAXOPS_INLINE [[gnu::always_inline]] inline
#define JAXOPS_LAMBDA __attribute__((always_inline))

namespace jaxops::cpu {

inline constexpr int kVectorBytes = JAXOPS_VECTOR_BYTES;

template <typename T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(1), may_alias));
};

template <typename T>
using Vec = typename VectorOf<T, kLanes<T>>::type;

// The scalar type of a vector, and the integers that its comparisons give.
template <typename V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
template <typename V>
using Mask = decltype(std::declval<V>() < std::declval<V>());

template <typename Body, int... Index>
JAXOPS_INLINE void unroll(Body&& body, std::integer_sequence<int, Index...>) {
  (body(std::integral_constant<int, Index>()), ...);
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Runs `body(i)` for each compile-time i below Count, so that arrays stay in registers.
template <int Count, typename Body>
JAXOPS_INLINE void unroll(Body&& body) {
  unroll(body, std::make_integer_sequence<int, Count>());
}

template <typename To, typename From>
JAXOPS_INLINE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <typename T>
JAXOPS_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <typename T>
JAXOPS_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T, kLanes<T>>::unaligned*>(from);
}

template <typename T>
JAXOPS_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T, kLanes<T>>::unaligned*>(to) = value;
}

// Stops the compiler from loading a value again for each use.
template <typename V>
JAXOPS_INLINE void keep_in_register([[maybe_unused]] V& value) {
#if JAXOPS_AVX512 || JAXOPS_AVX2
  asm("" : "+v"(value));
#elif JAXOPS_NEON
  asm("" : "+w"(value));
#endif
}

// A non-temporal store, which does not read the line first. `to` is aligned to a vector, and
// `end_streaming` must follow before another thread reads it.
JAXOPS_INLINE void stream(float* to, Vec<float> value) {
#if JAXOPS_AVX512
  _mm512_stream_ps(to, value);
#elif JAXOPS_AVX2
  _mm256_stream_ps(to, value);
#else
  store(to, value);
#endif
}

JAXOPS_INLINE void end_streaming() {
#if JAXOPS_AVX512 || JAXOPS_AVX2
  _mm_sfence();
#endif
}

// Prefetches a cache line into L2. It may lie past the end of `base`'s tensor, since a prefetch
// never faults.
template <typename T>
JAXOPS_INLINE void prefetch(const T* base, int64_t offset = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset * sizeof(T)), 0, 2);
}

template <typename T>
JAXOPS_INLINE Mask<Vec<T>> lane_numbers() {
  Mask<Vec<T>> index{};
  unroll<kLanes<T>>([&](auto i) JAXOPS_LAMBDA { index[int(i)] = i; });
  return index;
}

// True in the first `count` lanes.
template <typename T>
JAXOPS_INLINE Mask<Vec<T>> first_lanes(int64_t count) {
  return lane_numbers<T>() < Lane<Mask<Vec<T>>>(count);
}

// The first `count` lanes, at most a vector's, and zeros after. Nothing past them is read.
template <typename T>
JAXOPS_INLINE Vec<T> load(const T* from, int64_t count) {
  if (count >= kLanes<T>) return load(from);
#if JAXOPS_AVX512
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps((1 << count) - 1, from);
  if constexpr (std::is_same_v<T, double>) return _mm512_maskz_loadu_pd((1 << count) - 1, from);
#elif JAXOPS_AVX2
  if constexpr (std::is_same_v<T, float>) {
    return _mm256_maskload_ps(from, __m256i(first_lanes<T>(count)));
  }
  if constexpr (std::is_same_v<T, double>) {
    return _mm256_maskload_pd(from, __m256i(first_lanes<T>(count)));
  }
#elif JAXOPS_NEON
  if constexpr (std::is_same_v<T, float>) {
    if (count < 2) return Vec<T>{count ? from[0] : 0, 0, 0, 0};
    return vcombine_f32(vld1_f32(from), float32x2_t{count == 3 ? from[2] : 0, 0});
  }
  if constexpr (std::is_same_v<T, double>) return Vec<T>{count ? from[0] : 0, 0};
#endif
  Vec<T> value{};
  std::memcpy(&value, from, count * sizeof(T));
  return value;
}

// Stores the first `count` lanes, at most a vector's.
template <typename T>
JAXOPS_INLINE void store(T* to, Vec<T> value, int64_t count) {
  if (count >= kLanes<T>) return store(to, value);
#if JAXOPS_AVX512
  if constexpr (std::is_same_v<T, float>) return _mm512_mask_storeu_ps(to, (1 << count) - 1, value);
  if constexpr (std::is_same_v<T, double>)
    return _mm512_mask_storeu_pd(to, (1 << count) - 1, value);
#elif JAXOPS_AVX2
  // AMD's masked store is microcoded, and slower than these pieces.
  if constexpr (std::is_same_v<T, float>) {
    __m128 part = _mm256_castps256_ps128(value);
    if (count & 4) _mm_storeu_ps(to, part), part = _mm256_extractf128_ps(value, 1), to += 4;
    if (count & 2) _mm_storeu_si64(to, __m128i(part)), part = _mm_movehl_ps(part, part), to += 2;
    if (count & 1) _mm_store_ss(to, part);
    return;
  }
  if constexpr (std::is_same_v<T, double>) {
    __m128d part = _mm256_castpd256_pd128(value);
    if (count & 2) _mm_storeu_pd(to, part), part = _mm256_extractf128_pd(value, 1), to += 2;
    if (count & 1) _mm_store_sd(to, part);
    return;
  }
#elif JAXOPS_NEON
  if constexpr (std::is_same_v<T, float>) {
    float32x2_t part = vget_low_f32(value);
    if (count & 2) vst1_f32(to, part), part = vget_high_f32(value), to += 2;
    if (count & 1) *to = part[0];
    return;
  }
  if constexpr (std::is_same_v<T, double>) {
    if (count) *to = value[0];
    return;
  }
#endif
  std::memcpy(to, &value, count * sizeof(T));
}

// As `load` and `store` of a `count` known to be at most kMost, but the other lanes are undefined.
// A narrower access seldom straddles two cache lines.
template <int kMax, typename T>
JAXOPS_INLINE Vec<T> load_narrow(const T* from, int64_t count) {
#if JAXOPS_AVX512
  const auto mask = (1u << count * (sizeof(T) / 4)) - 1;
  if constexpr (kMax * sizeof(T) == 16)
    return Vec<T>(_mm512_castps128_ps512(_mm_maskz_loadu_ps(mask, from)));
  if constexpr (kMax * sizeof(T) == 32)
    return Vec<T>(_mm512_castps256_ps512(_mm256_maskz_loadu_ps(mask, from)));
  return Vec<T>(_mm512_maskz_loadu_ps(mask, from));
#else
  return load(from, count);
#endif
}

template <int kMax, typename T>
JAXOPS_INLINE void store_narrow(T* to, Vec<T> value, int64_t count) {
#if JAXOPS_AVX512
  const auto mask = (1u << count * (sizeof(T) / 4)) - 1;
  const __m512 all = __m512(value);
  if constexpr (kMax * sizeof(T) == 16)
    return _mm_mask_storeu_ps(to, mask, __m128{all[0], all[1], all[2], all[3]});
  if constexpr (kMax * sizeof(T) == 32)
    return _mm256_mask_storeu_ps(
        to, mask, __m256{all[0], all[1], all[2], all[3], all[4], all[5], all[6], all[7]});
  _mm512_mask_storeu_ps(to, mask, all);
#else
  store(to, value, count);
#endif
}

// Runs `body(offset, lanes)` over `size` values. For whole vectors `lanes` is a compile-time
// constant, so passing it to `load` and `store` costs nothing.
template <typename T, typename Body>
JAXOPS_INLINE void for_vectors(int64_t size, Body&& body) {
  int64_t offset = 0;
  for (; offset + kLanes<T> <= size; offset += kLanes<T>) {
    body(offset, std::integral_constant<int64_t, kLanes<T>>());
  }
  if (offset < size) body(offset, (size - offset) & (kLanes<T> - 1));
}

// Inline, for runs too short to be worth a call to memcpy or memset.
template <typename T>
JAXOPS_INLINE void copy(T* to, const T* from, int64_t size) {
  for_vectors<T>(size, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
    Vec<T> value = load(from + i, lanes);
    asm("" : "+g"(i));  // otherwise the compiler turns the loop back into that call
    store(to + i, value, lanes);
  });
}

template <typename T>
JAXOPS_INLINE void zero(T* to, int64_t size) {
  for_vectors<T>(size, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
    asm("" : "+g"(i));
    store(to + i, Vec<T>{}, lanes);
  });
}

template <typename T>
JAXOPS_INLINE void accumulate(T* to, const T* from, int64_t size) {
  for_vectors<T>(size, [&](int64_t i, auto lanes) JAXOPS_LAMBDA {
    store(to + i, load(to + i, lanes) + load(from + i, lanes), lanes);
  });
}

// Both give `b` if either is NaN, as x86's instructions do.
template <typename V>
JAXOPS_INLINE V max(V a, V b) {
#if JAXOPS_AVX2
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <typename V>
JAXOPS_INLINE V min(V a, V b) {
#if JAXOPS_AVX2
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

JAXOPS_INLINE bool any_at_least(Mask<Vec<float>> values, Mask<Vec<float>> bounds) {
#if JAXOPS_AVX512
  return _mm512_cmpge_epi32_mask(__m512i(values), __m512i(bounds)) != 0;
#elif JAXOPS_AVX2
  return _mm256_movemask_ps(__m256(bounds > values)) != 0xff;
#elif JAXOPS_NEON
  return vmaxvq_u32(uint32x4_t(values >= bounds)) != 0;
#else
  bool any = false;
  for (int i = 0; i < kLanes<float>; ++i) any |= values[i] >= bounds[i];
  return any;
#endif
}

// Picks lanes of `a` followed by `b`.
template <int... Index, typename V>
JAXOPS_INLINE V shuffle(V a, V b) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, Mask<V>{Index...});
#endif
}

template <int Distance, typename V, int... Index>
JAXOPS_INLINE V swap_lanes(V value, std::integer_sequence<int, Index...>) {
  return shuffle<(Index ^ Distance)...>(value, value);
}

// Combines all lanes, and leaves the result in every lane.
template <typename V, typename Combine, int Distance = kLanes<Lane<V>> / 2>
JAXOPS_INLINE V across_lanes(V value, Combine combine) {
  value = combine(value,
                  swap_lanes<Distance>(value, std::make_integer_sequence<int, kLanes<Lane<V>>>()));
  if constexpr (Distance > 1) return across_lanes<V, Combine, Distance / 2>(value, combine);
  return value;
}

template <typename V>
JAXOPS_INLINE V sum_lanes(V value) {
  return across_lanes(value, [](V a, V b) JAXOPS_LAMBDA { return a + b; });
}

template <typename V>
JAXOPS_INLINE V max_lanes(V value) {
  return across_lanes(value, [](V a, V b) JAXOPS_LAMBDA { return max(a, b); });
}

}  // namespace jaxops::cpu
