// Dense convolution on oneDNN, in float32 and in bfloat16.
#pragma once

#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu::onednn {

#ifdef JAXOPS_ONEDNN
template <typename T>
inline constexpr bool kConvolves = !std::is_same_v<T, double>;
#else
template <typename T>
inline constexpr bool kConvolves = false;
#endif

template <typename T>
ConvAlgorithm<T> convolution();

}  // namespace jaxops::cpu::onednn
