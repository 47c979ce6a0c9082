// Unrolled kernels for the commonest depthwise windows.
#pragma once

#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

// True for 3x3 and 5x5 forward at stride 1 or 2, and for their input gradient at stride 1.
bool has_unrolled_kernel(const Layer& layer);

// `fused` is a bias and a clamp, applied in registers. `remaining` is applied after the store.
void run_unrolled_kernel(const ConvProblem<float>& problem, const Epilogue<float>& fused,
                         const Epilogue<float>& remaining, const Workers& workers);

}  // namespace jaxops::cpu
