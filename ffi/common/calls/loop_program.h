// A program of elementwise steps, as fused loops and score loops run it.
//
// RowSum and RowMax give every value of a row the row's sum or maximum. An output of such a step
// that has rows but no columns holds that value. Any other output is summed along the axes that it
// lacks. A rough function need be no more exact than bfloat16.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "ffi/common/call.h"

namespace jaxops {

// Each step's name and its number of inputs. Exports store positions in this list, so it only grows
// at the end; jaxops/_core/programs.py has the same one. True is 1 and false is 0.
// clang-format off
#define JAXOPS_STEPS(X) \
  X(Add, 2) X(Subtract, 2) X(Multiply, 2) X(Divide, 2) X(MultiplyAdd, 3) X(Maximum, 2) \
  X(Minimum, 2) X(Less, 2) X(LessEqual, 2) X(Equal, 2) X(NotEqual, 2) X(Where, 3) X(Negative, 1) \
  X(Abs, 1) X(Sqrt, 1) X(Exp, 1) X(Expm1, 1) X(Log, 1) X(Log1p, 1) X(Tanh, 1) X(Logistic, 1) \
  X(Erf, 1) X(Erfc, 1) X(WhereLess, 4) X(RowSum, 1) X(RowMax, 1) \
  X(RoundToBFloat16, 1) X(RoundToFloat16, 1) X(RoughExp, 1) X(RoughTanh, 1) \
  X(RoughLogistic, 1) X(RoughErfc, 1)
// clang-format on

struct LoopProgram {
#define JAXOPS_STEP_NAME(name, inputs) k##name,
#define JAXOPS_STEP_INPUTS(name, inputs) inputs,
  enum Operation { JAXOPS_STEPS(JAXOPS_STEP_NAME) };
  static constexpr int kInputs[] = {JAXOPS_STEPS(JAXOPS_STEP_INPUTS)};
#undef JAXOPS_STEP_NAME
#undef JAXOPS_STEP_INPUTS
  static constexpr int kMaxInputs = 4;
  static constexpr int64_t kMaxValues = 4096;

  // Whether it takes tens of instructions.
  static constexpr bool is_function(Operation operation) {
    return (kExp <= operation && operation <= kErfc) ||
           (kRoughExp <= operation && operation <= kRoughErfc);
  }

  // Values are numbered: the inputs, the constants, then each step's result.
  struct LoopStep {
    Operation operation;
    std::array<int, kMaxInputs> inputs;  // unused ones repeat the first

    constexpr bool reduces() const { return operation == kRowSum || operation == kRowMax; }
  };

  // An input or an output, and the axes along which it varies.
  struct Port {
    bool has_rows, has_columns;
    int value;

    bool is_full() const { return has_rows && has_columns; }
  };

  std::vector<Port> inputs, outputs;
  std::vector<float> constants;
  std::vector<LoopStep> steps;

  // Once the inputs are known. Gives the value of each of the `count` outputs.
  std::vector<int> decode(const Attributes& attributes, size_t count) {
    for (const int64_t bits : attributes.integers("constants", -1, INT32_MIN)) {
      const int32_t word = int32_t(bits);
      std::memcpy(&constants.emplace_back(), &word, sizeof word);
    }
    decode_steps(attributes.integers("steps", -1, 0));
    std::vector<int> made;
    for (const int64_t value : attributes.integers("outputs", int64_t(count), 0))
      made.push_back(checked_value(value));
    require(steps.empty() || std::count(made.begin(), made.end(), values() - 1),
            "the program's last step is not an output, so it was made for other operands");
    return made;
  }

  int values() const { return int(inputs.size() + constants.size() + steps.size()); }

  bool reduces() const {
    return std::any_of(steps.begin(), steps.end(), [](const auto& step) { return step.reduces(); });
  }

  // Null for an input or a constant.
  const LoopStep* step_of(int value) const {
    const int index = value - int(inputs.size() + constants.size());
    return index < 0 ? nullptr : &steps[index];
  }

 private:
  int checked_value(int64_t value) const {
    require(value < values(), "the program uses value ", value, " before it has one");
    return int(value);
  }

  // Each step is its operation, followed by its inputs.
  void decode_steps(const Shape& code) {
    for (int64_t at = 0; at < code.rank();) {
      require(code[at] < int64_t(std::size(kInputs)), "operation ", code[at], " is unknown");
      LoopStep step{Operation(code[at++]), {}};
      const int count = kInputs[step.operation];
      require(at + count <= code.rank(), "the program's last step lacks an input");
      for (int i = 0; i < kMaxInputs; ++i)
        step.inputs[i] = checked_value(code[at + (i < count ? i : 0)]);
      at += count;
      steps.push_back(step);
      require(values() <= kMaxValues, "the program has more than ", kMaxValues, " values");
    }
  }
};

}  // namespace jaxops
