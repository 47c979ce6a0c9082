// The FFI target of batched matrix products. Each matrix is read and written where it lies.
#include "ffi/common/calls/matmul.h"

#include "ffi/cpu/gemm/product.h"
#include "ffi/cpu/runtime/clear.h"

namespace jaxops::cpu {
namespace {

using Label = MatmulCall::Label;

template <typename S>
S* matrix_of(const MatmulCall& call, const MatmulCall::Array& array, int64_t index) {
  FlatIndex flat{index};
  S* data = array.tensor->as<S>();
  for (int64_t label = Label::kFirstBatch; label < call.sizes.rank(); ++label)
    data += flat.next_coordinate(call.sizes[label]) * array.strides[label];
  return data;
}

Plan plan(const Call& raw, const Context& context) {
  const MatmulCall call(raw);
  const Tensor& result = raw.results[0];
  if (std::count(call.sizes.begin(), call.sizes.end(), 0))
    return {"gemm", [&] { clear(result.data, result.bytes(), context.workers); }};
  const auto strides = [](const MatmulCall::Array& array, Label row, Label column) {
    return Strides{array.strides[row], array.strides[column]};
  };
  const ProductLayout layout{
      {call.sizes[Label::kRows], call.sizes[Label::kColumns], call.sizes[Label::kDepth]},
      strides(call.left, Label::kRows, Label::kDepth),
      strides(call.right, Label::kDepth, Label::kColumns),
      strides(call.result, Label::kRows, Label::kColumns),
      call.sizes.elements(Label::kFirstBatch, call.sizes.rank())};
  const Machine machine = Machine::of(context);
  const auto block = [&](int64_t workers) {
    return ProductBlocking(layout, size_of(result.type), machine, workers);
  };
  const Workers workers = context.workers.for_cost(machine.cycles(block(1).work()));
  const ProductBlocking blocking = block(workers.count());
  const auto run = [=](auto type) {
    using S = decltype(type);
    const auto operands = [&](int64_t i) {
      return ProductOperands<S>{matrix_of<S>(call, call.left, i), matrix_of<S>(call, call.right, i),
                                matrix_of<S>(call, call.result, i)};
    };
    run_products<S>(blocking, operands, workers);
  };
  return {"gemm", [&result, run] { with_storage_type(result.type, run); }, "",
          blocking.workspace_bytes(workers.count()), blocking.items()};
}

const RegisterOp kTarget("matmul", plan);

}  // namespace
}  // namespace jaxops::cpu
