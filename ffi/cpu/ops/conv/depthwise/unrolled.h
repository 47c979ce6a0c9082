// The forward pass of the commonest depthwise windows, with all of a tile's steps unrolled.
#pragma once

#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

// 3x3 and 5x5 at stride 1 or 2, where there are registers for two lines of sums.
bool has_unrolled_kernel(const Layer& layer);

// `fused` is a bias and a clamp, and `remaining` follows it.
void run_unrolled_kernel(const ConvProblem<float>& problem, const Epilogue<float>& fused,
                         const Epilogue<float>& remaining, const Workers& workers);

}  // namespace jaxops::cpu
