// Lets an algorithm that reads and writes in place serve 16-bit data. It runs on one band of image
// lines at a time, which is widened into the cache and narrowed out of it.
#pragma once

#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

std::optional<Estimate> estimate_in_bands(const ConvAlgorithm<float>& algorithm, const Layer& layer,
                                          int64_t workers);

void run_in_bands(const Runner<float>& run, const ConvProblem<float>& problem,
                  const Workers& workers);

}  // namespace jaxops::cpu
