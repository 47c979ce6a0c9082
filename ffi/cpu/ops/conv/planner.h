// Algorithm selection for convolution. It uses a cost model and no timings, so runs are
// reproducible.
#pragma once

#include <memory>

#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

template <typename T>
struct Choice {
  const char *name = "direct", *reorders = "";
  Runner<T> run;      // empty if no algorithm serves the layer
  Estimate estimate;  // for one member
  double cycles = 0;  // for all members; sets the number of workers
};

// Throws if no algorithm has the name.
const ConvAlgorithm<float>& algorithm_named(std::string_view name);

// The result is kept in an LRU cache.
template <typename T>
std::shared_ptr<const Choice<T>> choose(const Layer& layer, int64_t members,
                                        const Context& context);

// Whether a channels-first layer trains faster as it is than transposed to channels last.
template <typename T>
bool is_faster_channels_first(Layer layer, int64_t members, const Context& context);

}  // namespace jaxops::cpu
