// Turns a complex kernel into the real matrices that the algorithms take, and back.
#include "ffi/cpu/ops/conv/complex.h"

#include <memory>

#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {
namespace {

// Multiplying (re, im) by a + bi is multiplying it by the matrix [[a, b], [-b, a]]. The input
// gradient reads that transposed, and JAX's takes no conjugate, so there b changes sign. The
// kernel gradient comes as such a matrix, [[re re, re im], [im re, im im]].
template <typename T>
void run_complex(const Tensor& kernel, Tensor& matrices, Direction direction, const Plan& plan,
                 const Workers& workers) {
  const int64_t width = matrices.shape.dim(-1), size = matrices.shape.elements();
  const ScratchBuffer<T> buffer(size);
  matrices.data = buffer.data();
  const auto for_weights = [&](auto body) {
    workers.for_cost(double(size)).for_ranges(size ? size / width / 2 : 0, 1, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        T *weights = kernel.as<T>() + row * width, *upper = &buffer[2 * row * width];
        for (int64_t i = 0; i < width; i += 2) body(weights + i, upper + i, upper + width + i);
      }
    });
  };
  if (direction == Direction::kKernelGrad) {
    plan.run();
    return for_weights([](T* weight, const T* upper, const T* lower) {
      weight[0] = upper[0] - lower[1];
      weight[1] = upper[1] + lower[0];
    });
  }
  const T sign = direction == Direction::kForward ? 1 : -1;
  for_weights([sign](const T* weight, T* upper, T* lower) {
    upper[0] = lower[1] = weight[0];
    upper[1] = sign * weight[1];
    lower[0] = -upper[1];
  });
  plan.run();
}

}  // namespace

Plan plan_complex(const Call& call, Direction direction, const Context& context,
                  Planner plan_real) {
  const DataType type = call.operands[0].type;
  const bool single = type == DataType::kComplex64, sums = direction == Direction::kKernelGrad;
  require(call.operands.size() >= 2 && call.results.size() == 1, "the call has ",
          call.operands.size(), " operands and ", call.results.size(), " results");
  require(!is_channels_first(call.attributes), "complex data must be channels last");
  require(direction != Direction::kForward ||
              Activation::decode(call.attributes).kind == Activation::kIdentity,
          "complex data takes no activation");
  const auto pairs = std::make_shared<Call>(call);
  for (auto* tensors : {&pairs->operands, &pairs->results}) {
    for (Tensor& tensor : *tensors) {
      require(tensor.type == type && tensor.shape.rank() >= 1, "an array is ", tensor.type,
              tensor.shape, ", but the first is ", type);
      tensor.type = single ? DataType::kFloat32 : DataType::kFloat64;
      tensor.shape.back() = checked_product(tensor.shape.back(), 2);
    }
  }
  Tensor& matrices = sums ? pairs->results[0] : pairs->operands[1];
  int64_t& inputs = matrices.shape[matrices.expect_floats("the kernel", 2).shape.rank() - 2];
  inputs = checked_product(inputs, 2);
  const Plan inner = plan_real(*pairs, context);
  Plan plan = inner;
  plan.run = [=, &kernel = sums ? call.results[0] : call.operands[1], &call, &context, &matrices] {
    pairs->use_buffers_of(call);
    (single ? run_complex<float> : run_complex<double>)(kernel, matrices, direction, inner,
                                                        context.workers);
  };
  plan.reorders = "kernel to real matrices";
  plan.workspace_bytes += matrices.bytes();
  return plan;
}

}  // namespace jaxops::cpu
