// The forward pass of the commonest depthwise windows, with all of a tile's steps unrolled.
#pragma once

#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

// 3x3 and 5x5 at stride 1 or 2, where there are registers for two lines of sums.
bool has_square_kernel(const Layer& layer);

// `first` is a bias and a clamp, and `rest` follows it.
void run_square_kernel(const Problem<float>& problem, const Epilogue<float>& first,
                       const Epilogue<float>& rest, const Workers& workers);

}  // namespace jaxops::cpu
