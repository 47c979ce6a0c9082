// FFI arguments of the elementwise activations, and of the gradient of a convolution's bias and
// activation.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

// The table of activations. Each backend switches over the kinds with no default, so the compiler
// finds a forgotten one.
struct Activation {
  enum Kind {
    kIdentity,
    kRelu,
    kRelu6,
    kElu,
    kTanh,
    kSigmoid,
    kSilu,
    kGelu,
    kGeluTanh,
    kHardSwish
  };

  Kind kind = kIdentity;
  double alpha = 0;  // relu's negative slope or elu's scale

  // Whether it only limits a value to a range, as relu and relu6 do.
  bool clamps() const { return kind == kRelu6 || (kind == kRelu && alpha == 0); }

  static Activation decode(const Attributes& attributes) {
    return {attributes.choice<Kind>("activation",
                                    {"identity", "relu", "relu6", "elu", "tanh", "sigmoid", "silu",
                                     "gelu", "gelu_tanh", "hard_swish"}),
            attributes.number("alpha")};
  }

  // Whether a gradient's `saved` operand is the activation's output. Otherwise it is the input.
  bool slope_from_output() const {
    switch (kind) {
      case kIdentity:
      case kRelu6:
      case kTanh:
      case kSigmoid:
        return true;
      case kRelu:
      case kElu:
        return alpha >= 0;
      case kSilu:
      case kGelu:
      case kGeluTanh:
      case kHardSwish:
        break;
    }
    return false;
  }
};

// GELU's constants. Its tanh form is x * sigmoid(x * (kLinear + kCubic * x^2)).
namespace gelu {
inline constexpr double kRootHalf = 0.7071067811865476, kPeakDensity = 0.3989422804014327;
inline constexpr double kLinear = 4 * kPeakDensity, kCubic = 0.044715 * kLinear;
}  // namespace gelu

// Checks that `operands` operands and one result all have one shape and type.
inline const Tensor& expect_alike(const Call& call, size_t operands) {
  call.expect_counts(operands, 1);
  const Tensor& first = call.operands[0].expect_floats("the first operand", 0);
  for (const Tensor& operand : call.operands) operand.expect("an operand", first.type, first.shape);
  return call.results[0].expect("the result", first.type, first.shape);
}

// x -> y, or for the gradient (dy, saved) -> dx. The result may be an operand.
struct ActivationCall {
  Activation activation;
  const Tensor *result, *source;  // the source is x or dy
  const Tensor* saved;            // the source again, unless this is the gradient

  ActivationCall(const Call& call, bool gradient)
      : activation(Activation::decode(call.attributes)),
        result(&expect_alike(call, 1 + gradient)),
        source(&call.operands.front()),
        saved(&call.operands.back()) {}
};

// (dy, [saved], [real rows]) -> (dbias, [dz]), with saved and dz if there is an activation.
// dz may be dy.
struct EpilogueGradCall {
  Activation activation;
  DataType type;
  int64_t members, rows, channels;
  int64_t plane = 1;  // channels first, a row is a sample, with this many values for each channel
  const Tensor *dy, *saved = nullptr;
  const Tensor* real_rows = nullptr;  // per member, for a ragged batch; clamp it before use
  const Tensor *dbias, *dz = nullptr;

  explicit EpilogueGradCall(const Call& call, bool takes_channels_first = false)
      : activation(Activation::decode(call.attributes)) {
    const bool active = activation.kind != Activation::kIdentity;
    const bool ragged = call.attributes.flag("ragged");
    call.expect_counts(1 + active + ragged, 1 + active);
    const int64_t leading = call.results[0].expect_floats("dbias", 1).shape.rank() - 1;
    const bool first = is_channels_first(call.attributes);
    require(!first || (takes_channels_first && !ragged), "this call must be channels last");
    const Shape& shape = call.operands[0].expect_floats("dy", leading + 1 + first).shape;
    const int64_t axis = first ? leading + 1 : shape.rank() - 1;
    type = call.operands[0].type;
    members = shape.elements(0, leading);
    rows = shape.elements(leading, axis);
    channels = shape[axis];
    plane = shape.elements(axis + 1, shape.rank());
    dy = &call.operands[0];
    dbias = &call.results[0].expect("dbias", type, shape.first(leading).then({channels}));
    if (active) {
      saved = &call.operands[1].expect("saved", type, shape);
      dz = &call.results[1].expect("dz", type, shape);
    }
    if (ragged) {
      real_rows = &call.operands.back().expect("rows", DataType::kInt32, shape.first(leading));
    }
  }
};

}  // namespace jaxops
