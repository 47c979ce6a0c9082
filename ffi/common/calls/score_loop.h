// FFI arguments of a score loop: matrix products that make scores, a program of elementwise steps
// on them, and products that use its results. Attention is one, and so is its gradient.
//
// The loop runs over `size`, which is (*batch, rows, columns). The operands are:
//   - for each of the first `products` inputs of the program, a matrix with a line for each row and
//     one with a line for each column. The input is the dot products of those lines;
//   - an array for each other input, float32 or bool;
//   - for each result that is a product, the matrix whose lines it sums, weighted by its output.
//
// An array may have any shape. The attributes `operands` and `results` give each one's layout: its
// offset, its lines' width, a stride for each axis of `size`, and the stride along a line. An array
// that is no matrix has lines of width 1. A result is summed along an axis whose stride is 0.
// `multiplies` says which results are products.
#pragma once

#include "ffi/common/calls/loop_program.h"

namespace jaxops {

struct ScoreLoopCall {
  struct Array {
    const Tensor* tensor;
    int64_t offset, width;
    Shape batch_strides;
    int64_t row_stride, column_stride, stride;
  };

  // The two matrices whose product is an input.
  struct Source {
    Array by_row, by_column;
  };

  struct Result : Array {
    enum Kind { kValues, kRowProduct, kColumnProduct };

    Kind kind;
    Array factor;    // of a product
    bool is_shared;  // several positions of the batch add to the same values

    bool sums_rows() const { return kind == kColumnProduct || (kind == kValues && !row_stride); }
  };

  Shape batch;
  int64_t rows, columns;
  std::vector<Source> sources;
  std::vector<Array> reads;
  std::vector<Result> results;
  LoopProgram program;

  explicit ScoreLoopCall(const Call& call) : size_(call.attributes.integers("size", -1, 1)) {
    require(size_.rank() >= 2 && !call.results.empty(), "the call needs rows, columns and results");
    batch = size_.first(size_.rank() - 2), rows = size_.dim(-2), columns = size_.dim(-1);
    size_.elements();
    const std::vector<Array> operands = describe(call.operands, call, "operands");
    const std::vector<Array> made = describe(call.results, call, "results");
    const Shape& multiplies = call.attributes.integers("multiplies", int64_t(made.size()), 0);
    const int64_t factors =
        int64_t(made.size()) - std::count(multiplies.begin(), multiplies.end(), 0);
    const int64_t products = call.attributes.integer("products", 1);
    require(2 * products + factors <= int64_t(operands.size()), "the call has too few operands");

    auto next = operands.begin();
    for (; int64_t(sources.size()) < products; next += 2) {
      sources.push_back({matrix(next[0], true, next->width), matrix(next[1], false, next->width)});
      program.inputs.push_back({true, true, int(program.inputs.size())});
    }
    for (; next < operands.end() - factors; ++next) {
      reads.push_back(values(*next));
      program.inputs.push_back(
          {next->row_stride > 0, next->column_stride > 0, int(program.inputs.size())});
    }
    for (const int value : program.decode(call.attributes, made.size())) {
      const Array& array = made[results.size()];
      check_covers(array);
      const auto kind = !multiplies[results.size()] ? Result::kValues
                        : array.column_stride       ? Result::kColumnProduct
                                                    : Result::kRowProduct;
      const bool is_product = kind != Result::kValues, by_row = kind == Result::kRowProduct;
      require(!is_product || (by_row ? array.row_stride || rows == 1 : !array.row_stride),
              "a product's result must have a line for each row, or for each column");
      results.push_back(
          {is_product ? array : values(array), kind,
           is_product ? matrix(*next++, !by_row, array.width) : Array{},
           std::count(array.batch_strides.begin(), array.batch_strides.end(), 0) > 0});
      program.outputs.push_back({true, is_product || array.column_stride > 0, value});
    }
  }

  // Where an array's part for one position of the batch starts.
  int64_t offset_of(const Array& array, int64_t slice) const {
    int64_t offset = array.offset;
    for (int64_t axis = batch.rank(); axis-- > 0; slice /= batch[axis])
      offset += slice % batch[axis] * array.batch_strides[axis];
    return offset;
  }

 private:
  std::vector<Array> describe(const std::vector<Tensor>& tensors, const Call& call,
                              const char* name) const {
    const int64_t each = size_.rank() + 3;
    auto at = call.attributes.integers(name, each * int64_t(tensors.size()), 0).begin();
    std::vector<Array> arrays;
    for (const Tensor& tensor : tensors) {
      require(tensor.type == DataType::kFloat32 || tensor.type == DataType::kBool, "one of the ",
              name, " is ", tensor.type, "; it must be float32 or bool");
      const auto end = at + each;
      arrays.push_back({&tensor, at[0], at[1], Shape(at + 2, end - 3), end[-3], end[-2], end[-1]});
      int64_t room = tensor.shape.elements() - at[0];
      for (int64_t axis = 0; axis <= size_.rank() && room > 0; ++axis)
        room -= ((axis < size_.rank() ? size_[axis] : at[1]) - 1) * at[2 + axis];
      require(at[1] > 0 && end[-1] > 0 && room > 0, "the layout ", Shape(at, end),
              " of one of the ", name, " does not fit its shape, ", tensor.shape);
      at = end;
    }
    return arrays;
  }

  static const Array& matrix(const Array& array, bool by_row, int64_t width) {
    const int64_t along = by_row ? array.row_stride : array.column_stride;
    require(array.tensor->type == DataType::kFloat32 && array.width == width &&
                !(by_row ? array.column_stride : array.row_stride) &&
                (along == 1 || array.stride == 1),
            "a matrix must be float32, as wide as its partner, and have a stride of 1");
    return array;
  }

  static const Array& values(const Array& array) {
    require(array.width == 1 && array.column_stride <= 1,
            "an array that is no matrix needs a width of 1, and a column stride of 0 or 1");
    return array;
  }

  // Each value of a result is written, and two workers never write the same one.
  void check_covers(const Array& result) const {
    const Shape sizes = size_.then({result.width});
    const Shape strides =
        result.batch_strides.then({result.row_stride, result.column_stride, result.stride});
    std::vector<std::pair<int64_t, int64_t>> axes;
    for (int64_t axis = 0; axis < sizes.rank(); ++axis) {
      if (strides[axis] && sizes[axis] > 1) axes.emplace_back(strides[axis], sizes[axis]);
    }
    std::sort(axes.begin(), axes.end());
    int64_t covered = 1;
    for (const auto& [stride, size] : axes) covered = stride == covered ? covered * size : 0;
    require(result.tensor->type == DataType::kFloat32 && covered == result.tensor->shape.elements(),
            "a result must be float32, and its strides must cover it once");
  }

  Shape size_;
};

}  // namespace jaxops
