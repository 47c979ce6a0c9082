// Dense convolution on oneDNN, in float32 and in bfloat16.
#pragma once

#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu::onednn {

#ifdef JAXOPS_ONEDNN
inline constexpr bool kConvolves = true;
#else
inline constexpr bool kConvolves = false;
#endif

ConvAlgorithm<float> convolution();

}  // namespace jaxops::cpu::onednn
