// Per-pixel ops on a ragged batch: runs the dense kernel on the real rows, and zeroes the spare
// ones.
#include "ffi/common/calls/real_rows.h"

#include <cstring>

#include "ffi/cpu/runtime/clear.h"
#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu {
namespace {

void run_member(const RealRowsCall& call, const Library::Op& plan_dense, int64_t member,
                const Context& context) {
  const int64_t rows = call.real_rows->as<int32_t>()[member], capacity = call.packed.capacity;
  const Tensor whole = call.dense(member, capacity).results[0];
  if (rows < 0 || rows > capacity) {
    // The sizes broke a bound. All bits set is NaN in every float type.
    return void(std::memset(whole.data, 0xff, whole.bytes()));
  }
  const Call dense = call.dense(member, rows);
  const int64_t written = dense.results[0].bytes();
  if (written > 0) plan_dense(dense, context).run();
  clear(whole.as<char>() + written, whole.bytes() - written, context.workers);
}

Plan plan(const std::string& op, const Call& raw, const Context& context) {
  const RealRowsCall call(raw);
  const auto& plan_dense = library().ops.at("jaxops_" + op);
  const char* kernel = plan_dense(call.dense(0, call.packed.capacity), context).kernel;
  const int64_t size = raw.results[0].shape.elements();
  return {kernel, [=, &context, &plan_dense] {
            context.workers.for_cost(3.0 * double(size))
                .for_members(size ? call.packed.members : 0,
                             [&](int64_t member, const Workers& own) {
                               Context inner = context;
                               inner.workers = own;
                               run_member(call, plan_dense, member, inner);
                             });
          }};
}

constexpr const char* kOps[] = {"activation", "activation_grad", "softmax", "softmax_grad",
                                "lrn",        "lrn_grad"};

template <int kOp>
RegisterOp target() {
  return {std::string("ragged_") + kOps[kOp],
          [](const Call& call, const Context& context) { return plan(kOps[kOp], call, context); }};
}

const RegisterOp kTargets[] = {target<0>(), target<1>(), target<2>(),
                               target<3>(), target<4>(), target<5>()};

}  // namespace
}  // namespace jaxops::cpu
