// The direct algorithm on chosen positions of a pass, for another that cannot vouch for them.
#pragma once

#include "ffi/cpu/ops/conv/subconv.h"

namespace jaxops::cpu {

struct PositionSubset {
  int64_t size;
  // Replaces `runs` with a range's positions. Some numbers may stand for none.
  std::function<void(Range, std::vector<PixelRun>& runs)> find_runs;
};

void run_direct_on_subset(const ConvProblem<float>& problem, const Subconv& subconv,
                          const PositionSubset& subset, const Workers& workers);

}  // namespace jaxops::cpu
