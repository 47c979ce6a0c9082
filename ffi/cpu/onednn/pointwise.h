// Plans that run forward activations, softmax and LRN on oneDNN. Each returns nothing if our own
// kernel should run.
#pragma once

#include <optional>

#include "ffi/common/calls/activation.h"
#include "ffi/common/calls/lrn.h"
#include "ffi/common/calls/softmax.h"
#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu::onednn {

#ifdef JAXOPS_ONEDNN
std::optional<Plan> plan_activation(const ActivationCall&, const Context&, const Workers&);
// `fallback` serves the rows that hold a value which is not finite.
std::optional<Plan> plan_softmax(const SoftmaxCall&, const Context&, const Workers&,
                                 std::function<void(Range rows)> fallback);
// `fallback` serves the whole call if it holds a value that is too large for oneDNN.
std::optional<Plan> plan_lrn(const LrnCall&, const Context&, const Workers&,
                             std::function<void()> fallback);
#else
inline constexpr auto plan_activation = [](const auto&...) { return std::optional<Plan>(); };
inline constexpr auto plan_softmax = plan_activation, plan_lrn = plan_activation;
#endif

}  // namespace jaxops::cpu::onednn
