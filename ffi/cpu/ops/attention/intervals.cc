// Rounding keeps the order of numbers, so a bound computed as the values are is still a bound.
#include "ffi/cpu/ops/attention/intervals.h"

namespace jaxops::cpu {
namespace {

using Loop = LoopProgram;

bool may_be_zero(Interval a) { return !(a.low > 0 || a.high < 0); }

Interval either(Interval a, Interval b) {
  a.include(b.low), a.include(b.high);
  return a;
}

// For a function that takes its extremes, and any NaN, at the ends of the intervals.
template <typename Function>
Interval at_corners(Function function, Interval a, Interval b, Interval c = {}) {
  Interval found = Interval::empty();
  for (const float x : {a.low, a.high}) {
    for (const float y : {b.low, b.high}) {
      for (const float z : {c.low, c.high}) found.include(function(x, y, z));
    }
  }
  return found;
}

// The kernels may round once or twice.
Interval multiply_add(Interval a, Interval b, Interval c) {
  if ((may_be_zero(a) && !b.is_finite()) || (may_be_zero(b) && !a.is_finite()))
    return Interval::unknown();
  const auto twice = [](float x, float y, float z) {
    const volatile float product = x * y;
    return product + z;
  };
  const auto once = [](float x, float y, float z) { return std::fma(x, y, z); };
  return either(at_corners(twice, a, b, c), at_corners(once, a, b, c));
}

// A comparison with NaN is false, which `never` need not know.
Interval truth(bool always, bool never) { return {float(always), float(!never)}; }
Interval less(Interval a, Interval b) { return truth(a.high < b.low, a.low >= b.high); }
Interval equal(Interval a, Interval b) {
  return truth(a.low == b.high && a.high == b.low, a.high < b.low || b.high < a.low);
}

Interval where(Interval condition, Interval a, Interval b) {
  return condition.is_zero() ? b : may_be_zero(condition) ? either(a, b) : a;
}

// Rounding to a 16-bit type moves a value by under 1%, or by half of float16's smallest number.
Interval rounded(Interval a, float largest) {
  const auto moved = [=](float x, float way) {
    const float bound = x == 0 || std::isinf(x) ? x : x + way * (std::abs(x) / 128 + 0x1p-24f);
    if (std::abs(bound) > largest) return bound * way > 0 ? way * INFINITY : -way * largest;
    return bound;
  };
  return {moved(a.low, -1), moved(a.high, 1)};
}

}  // namespace

Interval bounds_of(const Loop::LoopStep& step, const std::vector<Interval>& values) {
  const Interval a = values[step.inputs[0]], b = values[step.inputs[1]], c = values[step.inputs[2]];
  const auto if_numbers = [&](Interval bounds) {
    return std::isnan(a.low) || std::isnan(b.low) ? Interval::unknown() : bounds;
  };
  switch (step.operation) {
    case Loop::kAdd:
      return at_corners([](float x, float y, float) { return x + y; }, a, b);
    case Loop::kSubtract:
      return at_corners([](float x, float y, float) { return x - y; }, a, b);
    case Loop::kMultiply:
      return multiply_add(a, b, {});
    case Loop::kMultiplyAdd:
      return multiply_add(a, b, c);
    case Loop::kDivide:
      return may_be_zero(b) ? Interval::unknown()
                            : at_corners([](float x, float y, float) { return x / y; }, a, b);
    case Loop::kMaximum:
      return if_numbers({std::max(a.low, b.low), std::max(a.high, b.high)});
    case Loop::kMinimum:
      return if_numbers({std::min(a.low, b.low), std::min(a.high, b.high)});
    case Loop::kLess:
      return less(a, b);
    case Loop::kLessEqual:
      return truth(a.high <= b.low, a.low > b.high);
    case Loop::kEqual:
      return equal(a, b);
    case Loop::kNotEqual:
      return {1 - equal(a, b).high, 1 - equal(a, b).low};
    case Loop::kWhere:
      return where(a, b, c);
    case Loop::kWhereLess:
      return where(less(a, b), c, values[step.inputs[3]]);
    case Loop::kNegative:
      return {-a.high, -a.low};
    case Loop::kAbs:
      return if_numbers({std::max({a.low, -a.high, 0.0f}), a.magnitude()});
    case Loop::kRoundToBFloat16:
      return rounded(a, 0x1.fep127f);
    case Loop::kRoundToFloat16:
      return rounded(a, 65504);
    // The kernels' functions are approximate, so these bounds are generous.
    case Loop::kExp:
    case Loop::kRoughExp:
      return if_numbers({0, a.high < -110 ? 0 : std::exp(std::max(a.high, 0.0f) + 1)});
    case Loop::kLogistic:
    case Loop::kRoughLogistic:
      return if_numbers({0, a.high < -110 ? 0.0f : 2.0f});
    case Loop::kTanh:
    case Loop::kRoughTanh:
      return if_numbers({-2, 2});
    case Loop::kLog:
      return a.low > 0 && a.is_finite() ? Interval{std::log(a.low) - 1, std::log(a.high) + 1}
                                        : Interval::unknown();
    default:
      return Interval::unknown();
  }
}

}  // namespace jaxops::cpu
