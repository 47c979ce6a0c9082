// Chooses a layer's algorithm from estimates, never from timings, so that a run is reproducible.
#pragma once

#include <memory>

#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

template <typename T>
struct Choice {
  const char *name = "direct", *reorders = "";
  Runner<T> run;      // empty if no algorithm serves the layer
  Estimate estimate;  // for one member
  double cycles = 0;  // for all members, by which the workers are counted
};

// Throws if no algorithm has the name.
const ConvAlgorithm<float>& algorithm_named(std::string_view name);

// Remembered in a bounded cache.
template <typename T>
std::shared_ptr<const Choice<T>> choose(const Layer& layer, int64_t members,
                                        const Context& context);

// Whether a channels-first layer trains faster as it is than transposed to channels last.
template <typename T>
bool is_faster_channels_first(Layer layer, int64_t members, const Context& context);

// Whether a layer of bfloat16 data is faster in that arithmetic than widened to float32.
bool is_faster_in_bfloat16(const Layer& layer, int64_t members, const Context& context);

}  // namespace jaxops::cpu
