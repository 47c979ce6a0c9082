// FFI arguments of a fused sequence of 2-D convolutions with prepacked weights, on a dense batch:
//
//   (x, [gate], packed, bias, packed, bias, ..., [residual]) -> (y, [sums])
//
// The gate, (1, N, C), scales x. The residual is the last stage's. The sums, (1, N, O), are those
// of y's pixels. Stage 0's attributes are named "0.strides" and so on.
#pragma once

#include <deque>

#include "ffi/common/calls/packed_conv.h"

namespace jaxops {

// One convolution of the chain, as a call of its own. That has only the shapes; the tensors here
// are the chain's own, which have the data.
struct ChainStage {
  Call raw;
  PackedKernel kernel;
  const Tensor &packed, &bias, *residual;
  ConvCall call;

  ChainStage(Call restated, const Tensor& packed, const Tensor& bias, const Tensor* residual)
      : raw(std::move(restated)),
        kernel(raw.attributes),
        packed(packed),
        bias(bias),
        residual(residual),
        call(raw, Direction::kForward) {}
  ChainStage(const ChainStage&) = delete;
};

struct ConvChainCall {
  static constexpr int64_t kMaxStages = 8;

  const Tensor *x, *y, *gate = nullptr, *sums = nullptr;
  std::deque<ChainStage> stages;

  explicit ConvChainCall(const Call& call) {
    const Attributes& attributes = call.attributes;
    const int64_t count = attributes.integer("stages", 1, kMaxStages);
    const bool gated = attributes.flag("gate"), adds = attributes.flag("residual");
    call.expect_counts(1 + gated + 2 * count + adds, 1 + attributes.flag("sums"));
    x = &call.operands[0];
    y = &call.results[0];
    require(x->type == DataType::kFloat32 && x->shape.rank() == 5 && x->bytes() > 0, "x is ",
            x->type, x->shape, "; it must be float32 (1, N, H, W, C), and not empty");
    const auto by_image = [](const Tensor& of) {
      return of.shape.first(2).then({of.shape.dim(-1)});
    };
    if (gated) gate = &call.operands[1].expect("the gate", x->type, by_image(*x));
    for (int64_t i = 0; i < count; ++i) {
      const bool last = i + 1 == count;
      const Tensor* own = &call.operands[1 + gated + 2 * i];
      Call restated{{i ? stages.back().raw.results[0] : *x}, {}, stage_attributes(attributes, i)};
      const Shape& kernel = restated.attributes.integers("kernel_shape", 4, 1);
      const Shape& size = restated.attributes.integers("output_size", 2, 1);
      restated.results.push_back({x->type, x->shape.first(2).then(size).then({kernel.dim(-1)})});
      if (last) restated.results[0] = y->expect("y", x->type, restated.results[0].shape);
      restated.operands.push_back({x->type, Shape{1}.then(kernel)});
      restated.operands.push_back(own[1]);
      if (last && adds) restated.operands.push_back(call.operands.back());
      restated.attributes.set("bias", int64_t(1));
      restated.attributes.set("residual", int64_t(last && adds));
      stages.emplace_back(std::move(restated), own[0], own[1],
                          last && adds ? &call.operands.back() : nullptr);
    }
    if (call.results.size() > 1) sums = &call.results[1].expect("the sums", x->type, by_image(*y));
  }

 private:
  static Attributes stage_attributes(const Attributes& all, int64_t stage) {
    const std::string prefix = std::to_string(stage) + ".";
    Attributes own;
    for (const char* name : {"strides", "dilation", "low_padding", "kernel_shape", "output_size"}) {
      own.set(name, all.integers(prefix + name, -1, -kMaxExtent));
    }
    for (const char* name : {"algorithm", "activation", "precision"}) {
      own.set(name, all.text(prefix + name));
    }
    if (own.text("algorithm") == "pairs") own.set("rounded", std::string("bfloat16"));
    own.set("groups", all.integer(prefix + "groups", 1));
    own.set("alpha", all.number(prefix + "alpha"));
    return own;
  }
};

}  // namespace jaxops
