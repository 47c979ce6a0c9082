// The direct algorithm on chosen positions of a pass, for another that cannot vouch for them.
#pragma once

#include "ffi/cpu/ops/conv/subconv.h"

namespace jaxops::cpu {

struct Selection {
  int64_t size;
  // Replaces `runs` with a range's positions. Some numbers may stand for none.
  std::function<void(Range, std::vector<Run>& runs)> find_runs;
};

void run_directly(const Problem<float>& problem, const Pass& pass, const Selection& selection,
                  const Workers& workers);

}  // namespace jaxops::cpu
