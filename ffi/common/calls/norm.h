// FFI arguments of batch, group and layer norm. The first two share four passes, around
// y = activation((x - mean) * factor + bias + residual):
//
//   batch_norm_moments  (x) -> each sample's mean, and its sum of squared deviations
//   batch_norm          (x, mean, factor, bias, [residual]) -> y
//   batch_norm_sums     (dy, x, mean, factor, bias, [kept]) -> sum(dz), sum(dz * (x - mean)), [dz]
//   batch_norm_grad     (dy, shift, tilt, x, mean, factor, bias)
//                           -> dz * factor + shift + tilt * (x - mean)
//
// Layer norm takes each row's own statistics:
//
//   layer_norm          (x, scale, bias, [residual]) -> y
//   layer_norm_grad     (dy, x, scale, bias, [residual]) -> dx, dscale, dbias, [dz]
//
// dz is dy times the activation's slope. Channels are last, and per-channel tensors are float32
// for 16-bit data. A ragged call ends with each sample's number of real rows. If it is `by_image`,
// it ends with each image's instead, and per-channel tensors have a row for each image.
#pragma once

#include "ffi/common/call.h"
#include "ffi/common/calls/activation.h"

namespace jaxops {

// What the calls share: x as (members, samples, rows, channels).
struct NormCall {
  DataType type;
  int64_t members, samples, rows, channels;
  bool by_image;
  int64_t images = 1;                 // in each sample
  const Tensor* real_rows = nullptr;  // (members, samples, images) if ragged; not checked here
  const Tensor* x;

  bool is_ragged() const { return ragged_; }

 protected:
  struct Counts {
    size_t operands, results;  // apart from the real rows, and from what a residual adds
    bool residual_operand = false, residual_result = false;
  };

  NormCall(const Call& call, Counts counts)
      : by_image(call.attributes.has("by_image") && call.attributes.flag("by_image")),
        ragged_(call.attributes.flag("ragged")) {
    require(ragged_ || !by_image, "by_image needs a ragged batch");
    call.expect_counts(counts.operands + counts.residual_operand + ragged_,
                       counts.results + counts.residual_result);
  }

  // Reads the sizes. The leading axes of `vector`, a per-channel tensor, say which of x's axes
  // index members. Samples are kept apart only in a ragged batch, unless each `is_member` itself.
  void measure(const Call& call, const Tensor& data, const Tensor& vector, bool is_member = false) {
    const int64_t leading =
        vector.expect_floats("a per-channel tensor", 1 + by_image).shape.rank() - 1 - by_image;
    const int64_t first_row_axis = leading + (ragged_ && !is_member && !by_image);
    const Shape& shape = data.expect_floats("x", first_row_axis + 1).shape;
    x = &data;
    type = data.type;
    channels = shape.dim(-1);
    members = shape.elements(0, leading);
    samples = shape.elements(leading, first_row_axis);
    rows = shape.elements(first_row_axis, shape.rank() - 1);
    if (by_image) images = vector.shape.dim(-2);
    const Shape each = by_image ? Shape{images} : Shape{};
    vector_ = shape.first(leading).then(each).then({channels});
    if (ragged_) {
      const Shape counts = shape.first(first_row_axis).then(each);
      real_rows = &call.operands.back().expect("rows", DataType::kInt32, counts);
    }
  }

  const Tensor* like_x(std::string_view name, const Tensor& tensor) const {
    return &tensor.expect(name, type, x->shape);
  }
  const Tensor* per_channel(std::string_view name, const Tensor& tensor) const {
    return &tensor.expect(name, type == DataType::kFloat64 ? type : DataType::kFloat32, vector_);
  }
  static bool has_residual(const Call& call) { return call.attributes.flag("residual"); }

 private:
  bool ragged_;
  Shape vector_;
};

struct MomentsCall : NormCall {
  const Tensor *mean, *squares;

  explicit MomentsCall(const Call& call) : NormCall(call, {1, 2}) {
    measure(call, call.operands[0], call.results[0], /*is_member=*/true);
    mean = per_channel("mean", call.results[0]);
    squares = per_channel("squares", call.results[1]);
  }
};

// A pass whose operands include (x, mean, factor, bias).
struct AffineCall : NormCall {
  Activation activation;
  const Tensor *mean, *factor, *bias;

 protected:
  AffineCall(const Call& call, Counts counts, size_t before_x)
      : NormCall(call, counts), activation(Activation::decode(call.attributes)) {
    const Tensor* context = &call.operands[before_x];
    measure(call, context[0], context[1]);
    mean = per_channel("mean", context[1]);
    factor = per_channel("factor", context[2]);
    bias = per_channel("bias", context[3]);
  }
};

struct BatchNormCall : AffineCall {
  const Tensor *residual = nullptr, *y;

  explicit BatchNormCall(const Call& call) : AffineCall(call, {4, 1, has_residual(call)}, 0) {
    if (has_residual(call)) residual = like_x("residual", call.operands[4]);
    y = like_x("y", call.results[0]);
  }
};

// With a residual, dz is its gradient, and the activation's derivative needs one more saved tensor,
// `kept`: y, or the residual if the derivative cannot be found from y.
struct BatchNormSumsCall : AffineCall {
  const Tensor *dy, *kept = nullptr;
  const Tensor *plain_sum, *centred_sum, *dz = nullptr;

  explicit BatchNormSumsCall(const Call& call)
      : AffineCall(call, {5, 2, has_residual(call), has_residual(call)}, 1) {
    dy = like_x("dy", call.operands[0]);
    plain_sum = per_channel("the plain sum", call.results[0]);
    centred_sum = per_channel("the centred sum", call.results[1]);
    if (has_residual(call)) {
      kept = like_x("the kept tensor", call.operands[5]);
      dz = like_x("dz", call.results[2]);
    }
  }
};

struct BatchNormGradCall : AffineCall {
  bool coupled;  // otherwise the statistics do not depend on x, and shift and tilt are not read
  const Tensor *dy, *shift, *tilt, *dx;

  explicit BatchNormGradCall(const Call& call)
      : AffineCall(call, {7, 1}, 3), coupled(call.attributes.flag("coupled")) {
    dy = like_x("dy", call.operands[0]);
    shift = per_channel("shift", call.operands[1]);
    tilt = per_channel("tilt", call.operands[2]);
    dx = like_x("dx", call.results[0]);
  }
};

// A call whose operands include (x, scale, bias, [residual]).
struct LayerNormOperands : NormCall {
  Activation activation;
  double epsilon;
  const Tensor *scale, *bias, *residual = nullptr;

 protected:
  LayerNormOperands(const Call& call, Counts counts, size_t before_x)
      : NormCall(call, counts),
        activation(Activation::decode(call.attributes)),
        epsilon(call.attributes.number("epsilon")) {
    const Tensor* context = &call.operands[before_x];
    measure(call, context[0], context[1]);
    scale = per_channel("scale", context[1]);
    bias = per_channel("bias", context[2]);
    if (has_residual(call)) residual = like_x("residual", context[3]);
  }
};

struct LayerNormCall : LayerNormOperands {
  const Tensor* y;

  explicit LayerNormCall(const Call& call)
      : LayerNormOperands(call, {3, 1, has_residual(call)}, 0), y(like_x("y", call.results[0])) {}
};

struct LayerNormGradCall : LayerNormOperands {
  const Tensor *dy, *dx, *dscale, *dbias, *dz = nullptr;

  explicit LayerNormGradCall(const Call& call)
      : LayerNormOperands(call, {4, 3, has_residual(call), has_residual(call)}, 1) {
    dy = like_x("dy", call.operands[0]);
    dx = like_x("dx", call.results[0]);
    dscale = per_channel("dscale", call.results[1]);
    dbias = per_channel("dbias", call.results[2]);
    if (residual) dz = like_x("dz", call.results[3]);
  }
};

}  // namespace jaxops
