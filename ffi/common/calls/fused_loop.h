// FFI arguments of a fused loop: a program of elementwise steps, whose values are stored or summed.
//
// The loop runs over (*slices, rows, columns). An operand has 1 for an axis along which it is
// broadcast, and a result has 1 for the rows or the columns if it is summed along them.
//
// Steps are computed in float32. Operands and whole results may also be bfloat16 or float16.
//
// If `slices` is not 0, it counts a whole array's slices, and `aliases` has pairs of an operand and
// a result. Those are whole arrays, in any shape.
//
// In a ragged loop each image is a slice, and the spare rows are one more. The last operand has
// each image's number of rows. Only arrays without rows then have an entry for each slice.
#pragma once

#include "ffi/common/calls/loop_program.h"

namespace jaxops {

struct FusedLoopCall {
  static constexpr int64_t kMaxRaggedColumns = 4096, kMaxReducedColumns = 4096;

  struct Array : LoopProgram::Port {
    const Tensor* tensor;
    int64_t slice_size;
    bool is_reshaped = false;
  };

  Shape slices;
  int64_t rows, columns;
  const Tensor* areas = nullptr;  // of a ragged loop
  std::vector<Array> operands, results;
  LoopProgram program;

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
    program.inputs.assign(operands.begin(), operands.end());
    for (const int value : program.decode(call.attributes, call.results.size())) {
      const size_t index = results.size();
      results.push_back(
          describe("a result", call.results[index], value, false, is_aliased(int64_t(index), 1)));
    }
    program.outputs.assign(results.begin(), results.end());
    require(!program.reduces() || columns <= kMaxReducedColumns, "a step reduces rows of ", columns,
            " values; it can take at most ", kMaxReducedColumns);
  }

  // Where an operand's part of a slice starts.
  int64_t offset_of(const Array& operand, int64_t slice) const {
    int64_t offset = 0, stride = operand.slice_size;
    if (operand.is_reshaped) return areas ? 0 : slice * stride;
    for (int64_t axis = slices.rank() - 1; axis >= 0; --axis) {
      const int64_t size = operand.tensor->shape[axis];
      if (size > 1) offset += slice % size * stride;
      stride *= size, slice /= slices[axis];
    }
    return offset;
  }

 private:
  void decode_areas(const Call& call) {
    require(!call.operands.empty() && call.operands.back().shape.rank() == 2,
            "a ragged loop's last operand must be its areas, of shape (1, images)");
    const int64_t images = call.operands.back().shape[1];
    areas = &call.operands.back().expect("areas", DataType::kInt32, {1, images});
    require(rows > 1 && columns <= kMaxRaggedColumns, "a ragged loop needs more than one row, ",
            "and at most ", kMaxRaggedColumns, " columns");
    slices = {1, images + 1};
  }

  Array describe(std::string_view name, const Tensor& tensor, int value, bool broadcasts,
                 bool aliased) const {
    const int64_t whole = checked_product(areas ? 1 : whole_slices_, rows, columns);
    if (whole_slices_ && is_computed_in_float32(tensor.type) && tensor.shape.elements() == whole &&
        aliased)
      return {{true, true, value}, &tensor, rows * columns, true};
    Shape wanted = slices.then({rows, columns});
    for (int64_t axis = 0; axis < std::min(wanted.rank(), tensor.shape.rank()); ++axis) {
      if (tensor.shape[axis] == 1 && (broadcasts || axis >= slices.rank())) wanted[axis] = 1;
    }
    if (areas && wanted.dim(-2) == rows) wanted[1] = 1;
    const LoopProgram::Port port{wanted.dim(-2) == rows, wanted.dim(-1) == columns, value};
    broadcasts || port.is_full() ? tensor.expect_mixed(name, DataType::kFloat32, wanted)
                                 : tensor.expect(name, DataType::kFloat32, wanted);
    return {port, &tensor, wanted.dim(-2) * wanted.dim(-1)};
  }

  int64_t whole_slices_;
};

}  // namespace jaxops
