// FFI arguments of convolution. Only ragged calls have sizes. The kernel is (*window, C/groups, O).
//
//   forward       (x, w, [sizes], [bias], [residual]) -> y
//   input grad    (y, w, [sizes]) -> x          where y and x hold dy and dx
//   kernel grad   (x, y, [sizes]) -> w
//
// On the CPU, each array may be any of float32, bfloat16 and float16.
#pragma once

#include "ffi/common/call.h"
#include "ffi/common/calls/activation.h"
#include "ffi/common/spatial.h"

namespace jaxops {

enum class Direction { kForward, kInputGrad, kKernelGrad };
enum class Precision { kDefault, kHigh, kHighest };
enum class Types { kSame, kMixed };  // that a handler takes

// What dense and ragged calls share. The direction says which of x, w and y is written.
struct ConvOperands {
  Direction direction;
  Types types;
  DataType type, rounded;  // x's, and as `rounded_type` gives it
  Precision precision;
  Activation activation;
  bool channels_first;
  int64_t members, groups, input_channels, output_channels;
  const Tensor *x, *w, *y;
  const Tensor *bias = nullptr, *residual = nullptr;

  // The tensor that the call writes.
  const Tensor& result() const {
    return direction == Direction::kForward ? *y : direction == Direction::kInputGrad ? *x : *w;
  }
  // Whether either of the two tensors that are multiplied is empty.
  bool has_empty_factor() const {
    const auto empty = [&](const Tensor* tensor) {
      return tensor != &result() && !tensor->bytes();
    };
    return empty(x) || empty(w) || empty(y);
  }

 protected:
  ConvOperands(const Call& call, Direction direction, size_t size_operands, int64_t channel_axis,
               Types types)
      : direction(direction),
        types(types),
        rounded(rounded_type(call.attributes)),
        precision(call.attributes.choice<Precision>("precision", {"default", "high", "highest"})),
        channels_first(is_channels_first(call.attributes)),
        groups(call.attributes.integer("groups", 1)) {
    require(channels_first == (channel_axis != -1), "this target takes only channels-last images");
    const bool forward = direction == Direction::kForward;
    const bool has_bias = forward && call.attributes.flag("bias");
    const bool has_residual = forward && call.attributes.flag("residual");
    call.expect_counts(2 + size_operands + has_bias + has_residual, 1);
    const Tensor *first = &call.operands[0], *second = &call.operands[1];
    const Tensor* result = &call.results[0];
    x = direction == Direction::kInputGrad ? result : first;
    w = direction == Direction::kKernelGrad ? result : second;
    y = forward ? result : direction == Direction::kInputGrad ? first : second;
    type = x->expect_floats("x", 1 - channel_axis).type;
    input_channels = x->shape.dim(channel_axis);
    output_channels = y->expect_floats("y", 1 - channel_axis).shape.dim(channel_axis);
    require(input_channels % groups == 0 && output_channels % groups == 0, "groups=", groups,
            " must divide the ", input_channels, " input and ", output_channels,
            " output channels");
    if (forward) activation = Activation::decode(call.attributes);
    if (has_bias) bias = &call.operands[2 + size_operands];
    if (has_residual) residual = &expect(call.operands.back(), "residual", y->shape);
  }

  const Tensor& expect(const Tensor& tensor, std::string_view name, const Shape& shape) const {
    return types == Types::kMixed ? tensor.expect_mixed(name, type, shape)
                                  : tensor.expect(name, type, shape);
  }

  void expect_kernel(const Shape& leading, const Shape& window) {
    members = leading.elements();
    expect(*w, "the kernel", leading.then(window).then({input_channels / groups, output_channels}));
    if (bias) expect(*bias, "bias", leading.then({output_channels}));
  }
};

// The high padding follows from the output's size: whatever lies outside the image is zero.
struct ConvCall : ConvOperands {
  int64_t rank, batch;
  Spatial input{1, 1, 1}, output{1, 1, 1}, window{1, 1, 1};
  Spatial strides{1, 1, 1}, dilation{1, 1, 1}, low_padding{0, 0, 0};

  ConvCall(const Call& call, Direction direction, bool takes_channels_first = false,
           Types types = Types::kSame)
      : ConvOperands(call, direction, 0,
                     takes_channels_first && is_channels_first(call.attributes)
                         ? -1 - call.attributes.integers("strides", -1, 1).rank()
                         : -1,
                     types) {
    const Shape& given_strides = call.attributes.integers("strides", -1, 1);
    rank = given_strides.rank();
    require(1 <= rank && rank <= 3, "strides=", given_strides, " must have 1 to 3 entries");
    const Shape& given_dilation = call.attributes.integers("dilation", rank, 1);
    const Shape& given_padding = call.attributes.integers("low_padding", rank, -kMaxExtent);
    const int64_t leading = x->expect_floats("x", rank + 2).shape.rank() - rank - 2;
    w->expect_floats("the kernel", rank + 2);
    y->expect_floats("y", rank + 2);
    batch = x->shape[leading];
    for (int64_t i = 0; i < rank; ++i) {
      const int64_t axis = 3 - rank + i;
      input[axis] = x->shape.dim(i - rank - !channels_first);
      output[axis] = y->shape.dim(i - rank - !channels_first);
      window[axis] = w->shape.dim(i - rank - 2);
      strides[axis] = given_strides[i];
      dilation[axis] = given_dilation[i];
      low_padding[axis] = given_padding[i];
      require(window[axis] >= 1, "the kernel has shape ", w->shape, "; its window is empty");
      require(input[axis] <= kMaxExtent && output[axis] <= kMaxExtent &&
                  checked_product(window[axis] - 1, dilation[axis]) < kMaxExtent,
              "a spatial size or a dilated window exceeds ", kMaxExtent, "; split the image");
    }
    Shape image(output.end() - rank, output.end());
    image.insert(channels_first ? image.begin() : image.end(), output_channels);
    expect(*y, "y", x->shape.first(leading + 1).then(image));
    expect_kernel(x->shape.first(leading), Shape(window.end() - rank, window.end()));
  }
};

}  // namespace jaxops
