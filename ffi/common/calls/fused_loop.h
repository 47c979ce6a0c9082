// FFI arguments of a fused loop: a program of elementwise steps, whose values are stored or summed.
//
// The loop runs over (*slices, rows, columns). An operand has 1 for an axis along which it is
// broadcast, and a result has 1 for the rows or the columns if it is summed along them.
//
// RowSum and RowMax give every value of a row the row's sum or maximum. A result of such a step
// that has rows but no columns holds that value, and not its sum along the row.
//
// If `slices` is not 0, it counts a whole array's slices, and `aliases` has pairs of an operand and
// a result. Those are whole arrays, in any shape.
//
// In a ragged loop each image is a slice, and the spare rows are one more. The last operand has
// each image's number of rows. Only arrays without rows then have an entry for each slice.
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
  X(Erf, 1) X(Erfc, 1) X(WhereLess, 4) X(RowSum, 1) X(RowMax, 1)
// clang-format on

struct FusedLoopCall {
#define JAXOPS_STEP_NAME(name, inputs) k##name,
#define JAXOPS_STEP_INPUTS(name, inputs) inputs,
  enum Operation { JAXOPS_STEPS(JAXOPS_STEP_NAME) };
  static constexpr int kInputs[] = {JAXOPS_STEPS(JAXOPS_STEP_INPUTS)};
#undef JAXOPS_STEP_NAME
#undef JAXOPS_STEP_INPUTS
  static constexpr int kMaxInputs = 4;
  static constexpr int64_t kMaxValues = 4096, kMaxRaggedColumns = 4096, kMaxReducedColumns = 4096;

  // Whether it takes tens of instructions.
  static constexpr bool is_function(Operation operation) {
    return kExp <= operation && operation <= kErfc;
  }

  // Values are numbered: the operands, the constants, then each step's result.
  struct LoopStep {
    Operation operation;
    std::array<int, kMaxInputs> inputs;  // unused ones repeat the first

    constexpr bool reduces() const { return operation == kRowSum || operation == kRowMax; }
  };

  struct Array {
    const Tensor* tensor;
    bool has_rows, has_columns;
    int value;
    int64_t slice_size;
    bool is_reshaped = false;

    bool is_full() const { return has_rows && has_columns; }
  };

  Shape slices;
  int64_t rows, columns;
  const Tensor* areas = nullptr;  // of a ragged loop
  std::vector<Array> operands, results;
  std::vector<float> constants;
  std::vector<LoopStep> steps;

  explicit FusedLoopCall(const Call& call) {
    const Shape& size = call.attributes.integers("size", 2, 1);
    rows = size[0], columns = size[1];
    require(!call.results.empty(), "the call has no results");
    whole_slices_ = call.attributes.has("slices") ? call.attributes.integer("slices", 0) : 0;
    if (whole_slices_) {
      slices = {1, whole_slices_};
    } else {
      const Shape& first = call.results[0].expect_floats("a result", 2).shape;
      slices = first.first(first.rank() - 2);
    }
    if (call.attributes.has("ragged") && call.attributes.flag("ragged")) decode_areas(call);
    checked_product(slices.elements(), rows, columns, sizeof(float));
    const Shape aliases = whole_slices_ ? call.attributes.integers("aliases", -1, 0) : Shape{};
    const auto is_aliased = [&](int64_t index, int64_t side) {
      for (int64_t i = side; i < aliases.rank(); i += 2) {
        if (aliases[i] == index) return true;
      }
      return false;
    };
    for (const Tensor& operand : call.operands) {
      if (&operand == areas) break;
      const int index = int(operands.size());
      operands.push_back(describe("an operand", operand, index, true, is_aliased(index, 0)));
    }
    for (const int64_t bits : call.attributes.integers("constants", -1, INT32_MIN)) {
      const int32_t word = int32_t(bits);
      std::memcpy(&constants.emplace_back(), &word, sizeof word);
    }
    decode_steps(call.attributes.integers("steps", -1, 0));
    const Shape& outputs = call.attributes.integers("outputs", int64_t(call.results.size()), 0);
    for (const Tensor& result : call.results) {
      results.push_back(describe("a result", result, checked_value(outputs[results.size()]), false,
                                 is_aliased(int64_t(results.size()), 1)));
    }
    require(steps.empty() || *std::max_element(outputs.begin(), outputs.end()) == values() - 1,
            "the program's last step is not an output, so it was made for other operands");
  }

  int values() const { return int(operands.size() + constants.size() + steps.size()); }

  // Null for an operand or a constant.
  const LoopStep* step_of(int value) const {
    const int index = value - int(operands.size() + constants.size());
    return index < 0 ? nullptr : &steps[index];
  }

  // Where an operand's part of a slice starts.
  const float* slice_of(const Array& operand, int64_t slice) const {
    int64_t offset = 0, stride = operand.slice_size;
    if (operand.is_reshaped) return operand.tensor->as<float>() + (areas ? 0 : slice * stride);
    for (int64_t axis = slices.rank() - 1; axis >= 0; --axis) {
      const int64_t size = operand.tensor->shape[axis];
      if (size > 1) offset += slice % size * stride;
      stride *= size, slice /= slices[axis];
    }
    return operand.tensor->as<float>() + offset;
  }

 private:
  int checked_value(int64_t value) const {
    require(value < values(), "the program uses value ", value, " before it has one");
    return int(value);
  }

  void decode_areas(const Call& call) {
    require(!call.operands.empty() && call.operands.back().shape.rank() == 2,
            "a ragged loop's last operand must be its areas, of shape (1, images)");
    const int64_t images = call.operands.back().shape[1];
    areas = &call.operands.back().expect("areas", DataType::kInt32, {1, images});
    require(rows > 1 && columns <= kMaxRaggedColumns, "a ragged loop needs more than one row, ",
            "and at most ", kMaxRaggedColumns, " columns");
    slices = {1, images + 1};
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
      require(!step.reduces() || columns <= kMaxReducedColumns, "a step reduces rows of ", columns,
              " values; it can take at most ", kMaxReducedColumns);
      steps.push_back(step);
      require(values() <= kMaxValues, "the program has more than ", kMaxValues, " values");
    }
  }

  Array describe(std::string_view name, const Tensor& tensor, int value, bool broadcasts,
                 bool aliased) const {
    const int64_t whole = checked_product(areas ? 1 : whole_slices_, rows, columns);
    if (whole_slices_ && tensor.type == DataType::kFloat32 && tensor.shape.elements() == whole &&
        aliased)
      return {&tensor, true, true, value, rows * columns, true};
    Shape wanted = slices.then({rows, columns});
    for (int64_t axis = 0; axis < std::min(wanted.rank(), tensor.shape.rank()); ++axis) {
      if (tensor.shape[axis] == 1 && (broadcasts || axis >= slices.rank())) wanted[axis] = 1;
    }
    if (areas && wanted.dim(-2) == rows) wanted[1] = 1;
    tensor.expect(name, DataType::kFloat32, wanted);
    return {&tensor, wanted.dim(-2) == rows, wanted.dim(-1) == columns, value,
            wanted.dim(-2) * wanted.dim(-1)};
  }

  int64_t whole_slices_;
};

}  // namespace jaxops
