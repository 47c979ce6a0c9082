// Direct convolution of a subset of the output, for the tiles that Winograd cannot compute
// accurately.
#pragma once

#include "ffi/cpu/ops/conv/subconv.h"

namespace jaxops::cpu {

struct PositionSubset {
  int64_t size;
  // Replaces `runs` with the positions numbered by a range. Some numbers may have no position.
  std::function<void(Range, std::vector<PixelRun>& runs)> find_runs;
};

void run_direct_on_subset(const ConvProblem<float>& problem, const Subconv& subconv,
                          const PositionSubset& subset, const Workers& workers);

}  // namespace jaxops::cpu
