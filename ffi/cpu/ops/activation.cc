// Elementwise activations and their gradients. The result may alias an operand.
#include "ffi/common/calls/activation.h"

#include "ffi/cpu/onednn/pointwise.h"
#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/vector/activations.h"
#include "ffi/cpu/vector/storage.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kPieceMultiple = 64;  // so that no two pieces share a cache line
// A result this large is unlikely to be in cache when it is next read, so it is written with
// non-temporal stores.
constexpr int64_t kStreamedBytes = 8 << 20;

template <typename S, bool kGradient>
void run_piece(const ActivationCall& call, Range range) {
  const S* first = call.source->as<S>() + range.begin;
  const S* saved = call.saved->as<S>() + range.begin;
  S* result = call.result->as<S>() + range.begin;
  const bool streams = call.result->bytes() >= kStreamedBytes && result != first &&
                       result != saved && uintptr_t(result) % kVectorBytes == 0;
  with_activation<Wide<S>>(call.activation, [=](auto function) {
    for_vectors<Wide<S>>(range.size(), [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
      const auto x = read(first + i, lanes);
      const auto y = kGradient ? function.gradient(x, read(saved + i, lanes)) : function.value(x);
      if constexpr (std::is_same_v<S, float>) {
        if (streams && lanes == kLanes<float>) return stream(result + i, y);
      }
      write(result + i, y, lanes);
    });
  });
  if (streams) end_streaming();
}

template <bool kGradient>
Plan plan(const Call& raw, const Context& context) {
  const ActivationCall call(raw, kGradient);
  const int64_t size = call.result->shape.elements();
  const Workers workers = context.workers.for_cost(0.7 * double(size));
  if (!kGradient) {
    if (auto plan = onednn::plan_activation(call, context, workers)) return *plan;
  }
  return {"vector", [call, size, workers] {
            with_storage_type(call.result->type, [&](auto type) {
              workers.for_ranges(size, kPieceMultiple, [&](Range range) {
                run_piece<decltype(type), kGradient>(call, range);
              });
            });
          }};
}

const RegisterOp kForward("activation", plan<false>), kGradient("activation_grad", plan<true>);

}  // namespace
}  // namespace jaxops::cpu
