// Interval arithmetic: bounds on a step's result, from bounds on its inputs.
#pragma once

#include <cmath>
#include <limits>

#include "ffi/common/calls/loop_program.h"

namespace jaxops::cpu {

// A value that may be NaN has NaN for both bounds.
struct Interval {
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  float low, high;

  static Interval empty() { return {kInfinity, -kInfinity}; }
  static Interval unknown() { return {NAN, NAN}; }

  bool is_zero() const { return low == 0 && high == 0; }
  bool is_finite() const { return std::isfinite(low) && std::isfinite(high); }
  float magnitude() const { return std::max(-low, high); }

  void include(float value) {
    *this = std::isnan(value) ? unknown() : Interval{std::min(low, value), std::max(high, value)};
  }
};

// For a step that does not reduce. `values` has the bounds of those before it.
Interval bounds_of(const LoopProgram::LoopStep& step, const std::vector<Interval>& values);

}  // namespace jaxops::cpu
