// FFI arguments of a score loop: matrix products that make scores, a program of elementwise steps
// on them, and products that use its results. Attention is one, and so is its gradient.
//
// The loop runs over `size`, which is (*batch, rows, columns). The operands are:
//   - for each of the first `products` inputs of the program, a matrix with a line for each row and
//     one with a line for each column. The input is the dot products of those lines;
//   - an array for each other input, which may be bool;
//   - for each result that is a product, the matrix whose lines it sums, weighted by its output.
//
// An array may have any shape. The attributes `operands` and `results` give each one's layout: its
// offset, its lines' width, a stride for each axis of `size`, and the stride along a line. An array
// that is no matrix has lines of width 1. A result is summed along an axis whose stride is 0.
// `multiplies` is 1 for a result that is a product, or 2 if its weights may also be rounded to its
// matrix's type. Steps are computed in float32. Operands and products may be bfloat16 or float16.
//
// A ragged loop has `samples`, the strides from the batch's axes to a sample's number, and two last
// operands with each sample's real rows and columns. It runs over those alone, and its results are
// 0 elsewhere. For the other operands and then the results, `packed` says which hold only the real
// rows (1) or columns (2). Their layouts are those of (samples, rows or columns, the rest).
#pragma once

#include "ffi/common/calls/loop_program.h"

namespace jaxops {

struct ScoreLoopCall {
  enum Packing { kWhole, kRealRows, kRealColumns };

  struct Array {
    const Tensor* tensor;
    int64_t offset, width;
    Shape batch_strides;
    int64_t row_stride, column_stride, stride;
    Packing packing;

    // Of a packed array: the values that it has for each row or column.
    int64_t pitch() const { return packing == kRealRows ? row_stride : column_stride; }
  };

  // One position of the batch.
  struct Slice {
    int64_t index, rows, columns;
    int64_t rows_left_out = 0, columns_left_out = 0;  // of packed arrays, by the earlier samples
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
    bool may_round;  // a product's weights, to its factor's type

    bool sums_rows() const { return kind == kColumnProduct || (kind == kValues && !row_stride); }
  };

  Shape batch;
  int64_t rows, columns;
  std::vector<Source> sources;
  std::vector<Array> reads;
  std::vector<Result> results;
  LoopProgram program;
  // Of a ragged loop.
  const Tensor *real_rows = nullptr, *real_columns = nullptr;
  int64_t samples = 1;
  // The most rows and columns, over all samples, for which every packed array has room.
  int64_t row_capacity = kMaxExtent, column_capacity = kMaxExtent;

  explicit ScoreLoopCall(const Call& call) : size_(call.attributes.integers("size", -1, 1)) {
    require(size_.rank() >= 2 && !call.results.empty(), "the call needs rows, columns and results");
    batch = size_.first(size_.rank() - 2), rows = size_.dim(-2), columns = size_.dim(-1);
    size_.elements();
    const int64_t lengths = call.attributes.has("samples") ? 2 : 0;
    const int64_t given = int64_t(call.operands.size()) - lengths;
    require(given >= 0, "the call has too few operands");
    if (lengths) decode_samples(call);
    const int64_t arrays = given + int64_t(call.results.size());
    const int64_t* const packed =
        lengths ? &*call.attributes.integers("packed", arrays, 0).begin() : nullptr;
    const std::vector<Array> operands =
        describe(call.operands.data(), given, call, "operands", packed);
    const std::vector<Array> made = describe(call.results.data(), arrays - given, call, "results",
                                             packed ? packed + given : nullptr);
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
      require(is_product ? array.tensor->type != DataType::kBool
                         : array.tensor->type == DataType::kFloat32,
              "a result is ", array.tensor->type, "; it must be float32, or 16 bits for a product");
      results.push_back({is_product ? array : values(array), kind,
                         is_product ? matrix(*next++, !by_row, array.width) : Array{},
                         std::count(array.batch_strides.begin(), array.batch_strides.end(), 0) > 0,
                         multiplies[results.size()] > 1});
      program.outputs.push_back({true, is_product || array.column_stride > 0, value});
    }
  }

  int64_t sample_of(int64_t slice) const { return along_batch(sample_strides_, slice); }

  // Where an array's part for a slice starts.
  int64_t offset_of(const Array& array, const Slice& slice) const {
    const int64_t left_out = array.packing == kRealRows ? slice.rows_left_out
                             : array.packing            ? slice.columns_left_out
                                                        : 0;
    return array.offset + along_batch(array.batch_strides, slice.index) - left_out * array.pitch();
  }

 private:
  int64_t along_batch(const Shape& strides, int64_t slice) const {
    int64_t offset = 0;
    for (int64_t axis = batch.rank(); axis-- > 0; slice /= batch[axis])
      offset += slice % batch[axis] * strides[axis];
    return offset;
  }

  void decode_samples(const Call& call) {
    real_columns = &call.operands.back(), real_rows = real_columns - 1;
    samples = real_rows->shape.elements();
    for (const Tensor* lengths : {real_rows, real_columns}) {
      require(lengths->type == DataType::kInt32 && lengths->shape.elements() == samples,
              "the real rows and columns must be int32, with one of each for each sample");
    }
    sample_strides_ = call.attributes.integers("samples", batch.rank(), 0);
    int64_t room = samples;
    for (int64_t axis = 0; axis < batch.rank() && room > 0; ++axis)
      room -= (batch[axis] - 1) * sample_strides_[axis];
    require(room > 0, "the strides ", sample_strides_, " lead past the ", samples, " samples");
  }

  // What the array would hold if it were not packed.
  int64_t elements_of(const Array& array) const {
    if (!array.packing) return array.tensor->shape.elements();
    return checked_product(samples, array.packing == kRealRows ? rows : columns, array.pitch());
  }

  // All that a packed array has for a row, or for a column, lies within one pitch.
  void check_packed(const Array& array) {
    const bool by_row = array.packing == kRealRows;
    const int64_t pitch = array.pitch(), each = checked_product(by_row ? rows : columns, pitch);
    bool fits = pitch > 0 && !(by_row ? array.column_stride : array.row_stride);
    int64_t reach = array.offset + (array.width - 1) * array.stride;
    for (int64_t axis = 0; axis < batch.rank(); ++axis) {
      const int64_t stride = array.batch_strides[axis], step = sample_strides_[axis];
      fits &= !step || stride == checked_product(step, each);
      reach += step ? 0 : (batch[axis] - 1) * stride;
    }
    require(fits && reach < pitch, "a packed array must be (rows or columns, the rest)");
    int64_t& capacity = by_row ? row_capacity : column_capacity;
    capacity = std::min(capacity, array.tensor->shape.elements() / pitch);
  }

  std::vector<Array> describe(const Tensor* tensors, int64_t count, const Call& call,
                              const char* name, const int64_t* packed) {
    const int64_t each = size_.rank() + 3;
    auto at = call.attributes.integers(name, each * count, 0).begin();
    std::vector<Array> arrays;
    for (int64_t i = 0; i < count; ++i, at += each) {
      const Tensor& tensor = tensors[i];
      require(is_computed_in_float32(tensor.type) || tensor.type == DataType::kBool, "one of the ",
              name, " is ", tensor.type, "; it must be float32, bfloat16, float16 or bool");
      require(!packed || packed[i] <= kRealColumns, "each entry of packed must be 0, 1 or 2");
      const auto end = at + each;
      arrays.push_back({&tensor, at[0], at[1], Shape(at + 2, end - 3), end[-3], end[-2], end[-1],
                        packed ? Packing(packed[i]) : kWhole});
      int64_t room = elements_of(arrays.back()) - at[0];
      for (int64_t axis = 0; axis <= size_.rank() && room > 0; ++axis)
        room -= ((axis < size_.rank() ? size_[axis] : at[1]) - 1) * at[2 + axis];
      require(at[1] > 0 && end[-1] > 0 && room > 0, "the layout ", Shape(at, end),
              " of one of the ", name, " does not fit its shape, ", tensor.shape);
      if (arrays.back().packing) check_packed(arrays.back());
    }
    return arrays;
  }

  static const Array& matrix(const Array& array, bool by_row, int64_t width) {
    const int64_t along = by_row ? array.row_stride : array.column_stride;
    require(array.tensor->type != DataType::kBool && array.width == width &&
                !(by_row ? array.column_stride : array.row_stride) &&
                (along == 1 || array.stride == 1),
            "a matrix must hold floats, be as wide as its partner, and have a stride of 1");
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
    require(covered == elements_of(result), "a result's strides must cover it once");
  }

  Shape size_, sample_strides_;
};

}  // namespace jaxops
