// The FFI targets of dense and ragged convolution. Each asks the planner for an algorithm, and runs
// it on every member.
#include "ffi/cpu/ops/conv/conv.h"

#include "ffi/common/calls/conv.h"
#include "ffi/cpu/ops/conv/complex.h"
#include "ffi/cpu/ops/conv/planner.h"
#include "ffi/cpu/ops/conv/subconv.h"
#include "ffi/cpu/runtime/clear.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {

template <typename T>
void apply_epilogue_to_zeros(const ConvProblem<T>& problem) {
  const Layer& layer = problem.layer;
  const Epilogue<T>& epilogue = problem.epilogue;
  const int64_t width = layer.output_channels, pixels = problem.images.output_pixels();
  const int64_t area = layer.channels_first ? volume(layer.typical_output) : 0;
  const ScratchBuffer<T> sums(layer.channels_first ? area : width);
  if (!layer.channels_first) {
    zero(sums.data(), width);
    return epilogue.apply({problem.y, width, 0, pixels, 1, {0, width}}, sums.data(), 0);
  }
  for (int64_t plane = 0; plane < layer.images * width; ++plane) {
    std::fill_n(sums.data(), area, epilogue.bias ? epilogue.bias[plane % width] : 0);
    epilogue.without_bias().apply({problem.y, area, plane, 1, 1, {0, area}}, sums.data(), 0);
  }
}

template void apply_epilogue_to_zeros(const ConvProblem<float>&);

namespace {

// Runs one member, and zeroes what the algorithm does not write: spare rows, or with nothing to
// sum, the whole result.
template <typename T>
void run_member(const ConvOperands& call, const Layer& layer, const ImageList& images,
                int64_t member, const Workers& workers, const Runner<T>& algorithm,
                const void* packed = nullptr) {
  const auto of = [&](const Tensor* tensor, DataType rounded = DataType::kFloat32) {
    return stored_member_of<T>(tensor, member, call.members, rounded);
  };
  const auto factor = [&](const Tensor* tensor) {
    return tensor == &call.result() ? of(tensor) : of(tensor, call.rounded);
  };
  const Stored<T> given_bias = of(call.bias);
  const ScratchBuffer<T> bias(given_bias.converts() * call.output_channels);
  if (given_bias.converts()) given_bias.read(bias.data(), {call.output_channels});
  const ConvProblem<T> problem{
      layer,
      images,
      factor(call.x),
      factor(call.w),
      factor(call.y),
      {given_bias.converts() ? bias.data() : given_bias.wide(), of(call.residual), call.activation},
      static_cast<const T*>(packed)};
  const int64_t size = call.result().shape.elements() / call.members;
  if (size == 0) return;
  const bool sums =
      layer.kernel_size() > 0 && images.input_pixels() > 0 && images.output_pixels() > 0;
  const int64_t pixels = layer.is_input_grad() ? images.input_pixels() : images.output_pixels();
  const int64_t written = !sums                    ? 0
                          : layer.is_kernel_grad() ? size
                                                   : pixels * layer.target_channels();
  clear(of(&call.result()) + written, size - written, workers);
  if (sums) return algorithm(problem, workers);
  if (layer.direction == Direction::kForward) apply_epilogue_to_zeros(problem);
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
  plan.cycles = choice->cycles;
  if (context.describe_only && choice->estimate.reliable)
    plan.work = layer.machine.itemise(choice->estimate.work);
  return plan;
}

template <Direction kDirection>
Plan plan_dense(const Call& raw, const Context& context) {
  if (is_complex(raw)) {
    return plan_complex(raw, kDirection, context, plan_dense<kDirection>);
  }
  const ConvCall call(raw, kDirection, /*takes_channels_first=*/true, Types::kMixed);
  if (call.result().shape.elements() == 0) return {"direct", [] {}};
  const Layer layer = Layer::of(call, context);
  const auto member = [call, layer](int64_t index, const Workers& workers, const auto& runner) {
    run_member(call, layer, layer.typical_images(), index, workers, runner);
  };
  return with_wide_type(call.type, [&](auto type) {
    using T = decltype(type);
    Plan plan = plan_members<T>(layer, call.members, context, member);
    if (context.describe_only && call.channels_first) {
      plan.takes_as_given = is_faster_channels_first<T>(layer, call.members, context);
    }
    return plan;
  });
}

Plan plan_images(const VarConvCall& call, const Context& context, Prepacking kernel) {
  if (call.window.images == 0 && call.result().shape.elements() == 0) return {"direct", [] {}};
  Layer unrotated = Layer::of(call, context);
  unrotated.packed = kernel.packed != nullptr;
  unrotated.in_panels = kernel.in_panels;
  const auto member = [call, unrotated, kernel](int64_t index, const Workers& workers,
                                                const auto& runner) {
    Layer layer = unrotated;
    ImageList images(call.window, {index, index + 1});
    if (layer.could_drop_width(images)) {
      layer.typical_input = {1, images.input_pixels() / images.size(), 1};
      layer.typical_output = {1, images.output_pixels() / images.size(), 1};
      layer.drop_width();
      images.drop_width();
    }
    run_member(call, layer, images, index, workers, runner, kernel.data());
  };
  Layer planned = unrotated;
  if (planned.could_drop_width(planned.typical_images())) planned.drop_width();
  return with_wide_type(call.type, [&](auto type) {
    return plan_members<decltype(type)>(planned, call.members, context, member);
  });
}

template <Direction kDirection>
Plan plan_ragged(const Call& raw, const Context& context) {
  return plan_images(VarConvCall(raw, kDirection, Types::kMixed), context, {});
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

Plan plan_packed(const Call& raw, const Context& context, bool ragged, Prepacking kernel) {
  if (ragged)
    return plan_images(VarConvCall(raw, Direction::kForward, Types::kMixed), context, kernel);
  const ConvCall call(raw, Direction::kForward, false, Types::kMixed);
  if (call.result().shape.elements() == 0) return {"direct", [] {}};
  Layer layer = Layer::of(call, context);
  layer.packed = kernel.packed != nullptr;
  layer.in_panels = kernel.in_panels;
  return plan_members<float>(
      layer, 1, context, [=](int64_t, const Workers& workers, const auto& runner) {
        run_member(call, layer, layer.typical_images(), 0, workers, runner, kernel.data());
      });
}

}  // namespace jaxops::cpu
