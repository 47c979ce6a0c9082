// Weight prepacking for `freeze`: the FFI targets that pack a kernel once, and that convolve with
// it.
#include <memory>

#include "ffi/cpu/ops/conv/conv.h"
#include "ffi/cpu/ops/conv/prepacked/packed_layout.h"

namespace jaxops::cpu {
namespace {

// When the plan is only described, `workspace_bytes` reports the size that the result must have.
Plan plan_packing(const Call& call, const Context& context) {
  call.expect_counts(1, 1);
  const PackedKernel described(call.attributes);
  const PackedLayout layout(described);
  const Tensor *kernel = &call.operands[0].expect_mixed("the kernel", DataType::kFloat32,
                                                        described.shape),
               *packed = context.describe_only ? nullptr : &layout.expect(call.results[0]);
  return {"vector", [=] { layout.pack(Stored<float>(*kernel), packed->as<float>()); }, "",
          layout.size() * int64_t(sizeof(float))};
}

// Applies the epilogue to the zeros in a ragged result's spare rows, as unfused code would.
void finish_spare_rows(const Call& raw, const Workers& workers) {
  const VarConvCall call(raw, Direction::kForward, Types::kMixed);
  const auto of = [](const Tensor* tensor) { return stored_member_of<float>(tensor, 0, 1); };
  const int64_t first = ImageList(call.window, {0, 1}).output_pixels(),
                width = call.output_channels;
  const int64_t rows = call.window.output.capacity - first;
  std::vector<float> bias(width), zeros(width);
  if (call.bias) of(call.bias).read(bias.data(), {width});
  const Epilogue<float> epilogue{bias.data(), of(call.residual), call.activation};
  workers.for_cost(double(rows * width)).for_ranges(rows, 1, [&](Range part) {
    epilogue.apply({of(call.y), width, first + part.begin, part.size(), 1, {0, width}},
                   zeros.data(), 0);
  });
}

// The algorithm that the kernel was packed for, unless another is faster on the plain kernel, or
// Winograd on the panels of `direct`.
Plan plan_for_layout(const Call& call, Context context, bool ragged, const PackedKernel& kernel,
                     const float* const* reordered) {
  const PackedLayout layout(kernel);
  const bool is_forced = context.forced_kernel == kernel.algorithm;
  if (context.forced_kernel.empty() || context.forced_kernel == "onednn")
    context.forced_kernel = "own";
  if (!layout.is_reordered()) return plan_packed(call, context, ragged, {});
  Context forcing = context;
  forcing.forced_kernel = kernel.algorithm;
  Plan packed = plan_packed(call, forcing, ragged, {reordered});
  require(packed.kernel == kernel.algorithm, "algorithm='", kernel.algorithm,
          "' cannot serve the call");
  const bool in_panels = kernel.algorithm == "direct";
  if (is_forced || !(in_panels || layout.has_plain())) return packed;
  Plan other = plan_packed(call, context, ragged, {nullptr, in_panels});
  return other.cycles > 0 && other.cycles < packed.cycles ? other : packed;
}

template <bool kRagged>
Plan plan_convolution(const Call& raw, const Context& context) {
  require(raw.operands.size() >= 2, "the call has no packed kernel");
  const PackedKernel kernel(raw.attributes);
  const Tensor& packed = raw.operands[1];
  const auto call = std::make_shared<Call>(raw);
  call->operands[1] = {DataType::kFloat32, kernel.shape, nullptr};
  const auto reordered = std::make_shared<const float*>();
  if (context.describe_only && kernel.algorithm.empty())
    return plan_packed(*call, context, kRagged, {reordered.get()});

  const PackedLayout layout(kernel);
  layout.expect(packed);
  call->operands[1].type = layout.plain_type();
  Plan plan = plan_for_layout(*call, context, kRagged, kernel, reordered.get());
  const bool fills = kRagged && raw.attributes.flag("fills_spare_rows");
  if (layout.is_reordered() && plan.kernel == kernel.algorithm) plan.reorders = "";
  plan.run = [=, &raw, &packed, &context, run = std::move(plan.run)] {
    PackedLayout::check_header(packed);
    call->use_buffers_of(raw);
    call->operands[1].data = layout.has_plain() ? layout.plain(packed) : layout.reordered(packed);
    *reordered = layout.reordered(packed);
    run();
    if (fills) finish_spare_rows(*call, context.workers);
  };
  return plan;
}

const RegisterOp kTargets[] = {
    {"pack_kernel", plan_packing},
    {"packed_conv", plan_convolution<false>},
    {"packed_var_conv", plan_convolution<true>},
};

}  // namespace
}  // namespace jaxops::cpu
