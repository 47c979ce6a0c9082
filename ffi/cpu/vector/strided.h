// Strided and masked SIMD loads.
#pragma once

#include <algorithm>

#include "ffi/cpu/vector/simd.h"

namespace jaxops::cpu {

// Steps up to this are gathered by shuffling whole vectors, and longer ones a value at a time.
inline constexpr int64_t kWidestShuffle = 4;

namespace detail {

// Takes into `found` the lanes that lie in `part`, the kPart-th vector of the memory.
template <int kStep, int kPart, typename V, int... Index>
JAXOPS_INLINE V pick(V found, V part, std::integer_sequence<int, Index...>) {
  constexpr int kCount = sizeof...(Index);
  return shuffle<(Index * kStep / kCount == kPart ? kCount + Index * kStep % kCount : Index)...>(
      found, part);
}

template <int kStep, typename T>
JAXOPS_INLINE void gather_vectors(T* to, const T* from, int64_t size) {
  for (int64_t done = 0; done < size; done += kLanes<T>) {
    const int64_t left = (size - done - 1) * kStep + 1;
    Vec<T> found{};
    unroll<kStep>([&](auto part) JAXOPS_LAMBDA {
      if (left <= part * kLanes<T>) return;
      found = pick<kStep, part>(
          found, load(from + done * kStep + part * kLanes<T>, left - part * kLanes<T>),
          std::make_integer_sequence<int, kLanes<T>>());
    });
    asm("" : "+g"(done));  // otherwise the compiler turns a step of 1 into a call to memcpy
    store(to + done, found);
  }
}

}  // namespace detail

// to[i] = from[i * step] for i below `size`. It may write anything up to the next whole vector.
template <typename T>
JAXOPS_INLINE void gather_line(T* to, const T* from, int64_t size, int64_t step) {
  if (step > kWidestShuffle) {
    for (int64_t i = 0; i < size; ++i) to[i] = from[i * step];
    return;
  }
  unroll<kWidestShuffle>([&](auto less) JAXOPS_LAMBDA {
    if (step == less + 1) detail::gather_vectors<less + 1>(to, from, size);
  });
}

// The lanes from `begin` to `end`, either of which may lie beyond the vector.
template <typename T>
class LaneRange {
 public:
  LaneRange() = default;
  JAXOPS_INLINE LaneRange(int64_t begin, int64_t end) {
    begin = std::clamp<int64_t>(begin, 0, kLanes<T>);
    end = std::clamp<int64_t>(end, 0, kLanes<T>);
#if JAXOPS_AVX512
    mask_ = ((1u << end) - 1) & ~((1u << begin) - 1);
#else
    mask_ = first_lanes<T>(end) & ~first_lanes<T>(begin);
#endif
  }

  // Those lanes of the vector at `base + offset`, and zeros. No other lane is read.
  JAXOPS_INLINE Vec<T> load(const T* base, int64_t offset) const {
    [[maybe_unused]] const T* from =
        reinterpret_cast<const T*>(uintptr_t(base) + offset * sizeof(T));
#if JAXOPS_AVX512
    if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask_, from);
    if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd(mask_, from);
#elif JAXOPS_AVX2
    if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, __m256i(mask_));
    if constexpr (sizeof(T) == 8) return _mm256_maskload_pd(from, __m256i(mask_));
#else
    Vec<T> value{};
    for (int i = 0; i < kLanes<T>; ++i) value[i] = mask_[i] ? base[offset + i] : 0;
    return value;
#endif
  }

 private:
#if JAXOPS_AVX512
  uint16_t mask_;
#else
  Mask<Vec<T>> mask_;
#endif
};

// to[i] = first + i * step for i below `count`. It may write up to a vector more.
template <typename T>
JAXOPS_INLINE void list_pointers(T** to, int64_t count, T* first, int64_t step) {
  using Addresses = Vec<uintptr_t>;
  const uintptr_t bytes = step * sizeof(T);
  Addresses next = uintptr_t(first) + Addresses(lane_numbers<uintptr_t>()) * bytes;
  for (int64_t i = 0; i < count; i += kLanes<uintptr_t>, next += bytes * kLanes<uintptr_t>) {
    store(reinterpret_cast<uintptr_t*>(to + i), next);
  }
}

}  // namespace jaxops::cpu
