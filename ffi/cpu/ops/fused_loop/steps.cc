// The vectorised loop of each elementwise operation that a fused loop's program can hold.
#include "ffi/cpu/ops/fused_loop/steps.h"

#include "ffi/cpu/vector/exact.h"
#include "ffi/cpu/vector/special.h"

namespace jaxops::cpu {
namespace {

using Loop = FusedLoopCall;

JAXOPS_INLINE Floats to_float(Mask<Floats> holds) { return holds ? splat(1.0f) : Floats{}; }

// The compiler drops the loads of inputs that an operation does not use.
template <Loop::Operation kOperation>
JAXOPS_INLINE Floats compute(Floats a, Floats b, Floats c, Floats d) {
  switch (kOperation) {
    case Loop::kAdd:
      return a + b;
    case Loop::kSubtract:
      return a - b;
    case Loop::kMultiply:
      return a * b;
    case Loop::kDivide:
      return a / b;
    case Loop::kMultiplyAdd:
      return a * b + c;
    case Loop::kMaximum:
      return maximum_of(a, b);
    case Loop::kMinimum:
      return minimum_of(a, b);
    case Loop::kLess:
      return to_float(a < b);
    case Loop::kLessEqual:
      return to_float(a <= b);
    case Loop::kEqual:
      return to_float(a == b);
    case Loop::kNotEqual:
      return to_float(a != b);
    case Loop::kWhere:
      return a != 0 ? b : c;
    case Loop::kNegative:
      return -a;
    case Loop::kAbs:
      return abs(a);
    case Loop::kSqrt:
      return sqrt(a);
    case Loop::kExp:
      return unbounded_exp(a);
    case Loop::kExpm1:
      return a == 0 ? a : unbounded_expm1(a);
    case Loop::kLog:
      return unbounded_log(a);
    case Loop::kLog1p:
      return log1p(a);
    case Loop::kTanh:
      return tanh(a);
    case Loop::kLogistic:
      return logistic(a);
    case Loop::kErf:
      return erf(a);
    case Loop::kErfc:
      return a == 0 ? splat(1.0f) : erfc(a);
    case Loop::kWhereLess:
      return a < b ? c : d;
  }
  __builtin_unreachable();
}

template <Loop::Operation kOperation>
void run_step(float* result, const float* a, const float* b, const float* c, const float* d,
              int64_t size) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < size; i += kLanes<float>) {
    store(result + i, compute<kOperation>(load(a + i), load(b + i), load(c + i), load(d + i)));
  }
}

}  // namespace

StepKernel kernel_of(FusedLoopCall::Operation operation) {
#define JAXOPS_STEP_KERNEL(name, inputs) run_step<Loop::k##name>,
  static constexpr StepKernel kKernels[] = {JAXOPS_STEPS(JAXOPS_STEP_KERNEL)};
#undef JAXOPS_STEP_KERNEL
  return kKernels[operation];
}

}  // namespace jaxops::cpu
