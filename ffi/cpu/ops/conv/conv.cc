// The FFI targets of dense and ragged convolution. Each asks the planner for an algorithm, and runs
// it on every member.
#include "ffi/cpu/ops/conv/conv.h"

#include "ffi/common/calls/conv.h"
#include "ffi/cpu/ops/conv/other_types.h"
#include "ffi/cpu/ops/conv/planner.h"
#include "ffi/cpu/ops/conv/subconv.h"
#include "ffi/cpu/runtime/clear.h"

namespace jaxops::cpu {
namespace {

// With no products to sum, the result is the epilogue applied to zeros.
template <typename T>
void apply_epilogue_to_zeros(const ConvProblem<T>& problem) {
  const Layer& layer = problem.layer;
  const int64_t width = layer.output_channels, pixels = problem.images.output_pixels();
  if (!layer.channels_first)
    return problem.epilogue.apply_in_place({problem.y, width, 0, pixels, 1, {0, width}});
  const int64_t area = volume(layer.typical_output);
  for (int64_t plane = 0; problem.epilogue.bias && plane < layer.images * width; ++plane) {
    std::fill_n(problem.y + plane * area, area, problem.epilogue.bias[plane % width]);
  }
  problem.epilogue.without_bias().apply_in_place({problem.y, 1, 0, 1, 1, {0, pixels * width}});
}

// Runs one member, and zeroes what the algorithm does not write: spare rows, or with nothing to
// sum, the whole result.
template <typename T>
void run_member(const ConvOperands& call, const Layer& layer, const ImageList& images,
                int64_t member, const Workers& workers, const Runner<T>& algorithm,
                const void* packed = nullptr) {
  const auto of = [&](const Tensor* tensor) { return member_of<T>(tensor, member, call.members); };
  const ConvProblem<T> problem{layer,
                               images,
                               of(call.x),
                               of(call.w),
                               of(call.y),
                               {of(call.bias), of(call.residual), call.activation},
                               static_cast<const T*>(packed)};
  const int64_t size = call.result().shape.elements() / call.members;
  if (size == 0) return;
  const bool sums =
      layer.kernel_size() > 0 && images.input_pixels() > 0 && images.output_pixels() > 0;
  const int64_t pixels = layer.is_input_grad() ? images.input_pixels() : images.output_pixels();
  const int64_t written = !sums                    ? 0
                          : layer.is_kernel_grad() ? size
                                                   : pixels * layer.target_channels();
  clear(of(&call.result()) + written, (size - written) * sizeof(T), workers);
  if (sums) return algorithm(problem, workers);
  // Only oneDNN takes bfloat16, and it is never chosen for an empty problem.
  if constexpr (sizeof(T) > 2) {
    if (layer.direction == Direction::kForward) apply_epilogue_to_zeros(problem);
  }
}

// `member(index, workers, runner)` runs one member.
template <typename T, typename Member>
Plan plan_members(const Layer& layer, int64_t members, const Context& context, Member member) {
  const auto choice = choose<T>(layer, members, context);
  const Workers workers = context.workers.for_cost(choice->cycles);
  Plan plan{choice->name,
            [=] {
              workers.for_members(members, [&](int64_t index, const Workers& own) {
                member(index, own, choice->run);
              });
            },
            layer.is_kernel_grad() ? "" : choice->reorders,
            choice->estimate.workspace_bytes * std::min(members, workers.count()),
            choice->estimate.work_items * members};
  if (context.describe_only && choice->estimate.reliable)
    plan.work = layer.machine.itemise(choice->estimate.work);
  return plan;
}

template <Direction kDirection>
Plan plan_dense(const Call& raw, const Context& context) {
  if (is_complex(raw)) {
    return plan_complex(raw, kDirection, context, plan_dense<kDirection>);
  }
  const ConvCall call(raw, kDirection, /*takes_channels_first=*/true);
  if (call.result().shape.elements() == 0) return {"direct", [] {}};
  const Layer layer = Layer::of(call, context);
  const auto member = [call, layer](int64_t index, const Workers& workers, const auto& runner) {
    run_member(call, layer, layer.typical_images(), index, workers, runner);
  };
  if (call.type == DataType::kBFloat16 && is_faster_in_bfloat16(layer, call.members, context)) {
    return plan_members<BFloat16>(layer, call.members, context, member);
  }
  if (size_of(call.type) == 2) return plan_widened(raw, context, plan_dense<kDirection>);
  return with_wide_type(call.type, [&](auto type) {
    using T = decltype(type);
    Plan plan = plan_members<T>(layer, call.members, context, member);
    if (context.describe_only && call.channels_first) {
      plan.takes_as_given = is_faster_channels_first<T>(layer, call.members, context);
    }
    return plan;
  });
}

// `packed` is null unless the kernel was prepacked.
Plan plan_images(const VarConvCall& call, const Context& context, const float* const* packed) {
  if (call.window.images == 0 && call.result().shape.elements() == 0) return {"direct", [] {}};
  Layer unrotated = Layer::of(call, context);
  unrotated.packed = packed != nullptr;
  const auto member = [call, unrotated, packed](int64_t index, const Workers& workers,
                                                const auto& runner) {
    Layer layer = unrotated;
    ImageList images(call.window, {index, index + 1});
    if (layer.could_drop_width(images)) {
      layer.typical_input = {1, images.input_pixels() / images.size(), 1};
      layer.typical_output = {1, images.output_pixels() / images.size(), 1};
      layer.drop_width();
      images.drop_width();
    }
    run_member(call, layer, images, index, workers, runner, packed ? *packed : nullptr);
  };
  Layer planned = unrotated;
  if (planned.could_drop_width(planned.typical_images())) planned.drop_width();
  return with_wide_type(call.type, [&](auto type) {
    return plan_members<decltype(type)>(planned, call.members, context, member);
  });
}

template <Direction kDirection>
Plan plan_ragged(const Call& raw, const Context& context) {
  return plan_images(VarConvCall(raw, kDirection), context, nullptr);
}

const RegisterOp kTargets[] = {
    {"conv", plan_dense<Direction::kForward>},
    {"conv_input_grad", plan_dense<Direction::kInputGrad>},
    {"conv_kernel_grad", plan_dense<Direction::kKernelGrad>},
    {"var_conv", plan_ragged<Direction::kForward>},
    {"var_conv_input_grad", plan_ragged<Direction::kInputGrad>},
    {"var_conv_kernel_grad", plan_ragged<Direction::kKernelGrad>},
};

}  // namespace

Plan plan_packed(const Call& raw, const Context& context, bool ragged, const float* const* packed) {
  if (ragged) return plan_images(VarConvCall(raw, Direction::kForward), context, packed);
  const ConvCall call(raw, Direction::kForward);
  if (call.result().shape.elements() == 0) return {"direct", [] {}};
  Layer layer = Layer::of(call, context);
  layer.packed = true;
  return plan_members<float>(
      layer, 1, context, [=](int64_t, const Workers& workers, const auto& runner) {
        run_member(call, layer, layer.typical_images(), 0, workers, runner, *packed);
      });
}

}  // namespace jaxops::cpu
