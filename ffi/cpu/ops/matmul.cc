// The FFI target of batched matrix products. Each matrix is read and written where it lies.
#include "ffi/common/calls/matmul.h"

#include "ffi/cpu/gemm/product.h"
#include "ffi/cpu/runtime/clear.h"

namespace jaxops::cpu {
namespace {

using Label = MatmulCall::Label;

template <typename T>
Stored<T> matrix_of(const MatmulCall& call, const MatmulCall::Array& array, Storage storage,
                    int64_t index) {
  FlatIndex flat{index};
  Stored<T> data(array.tensor->data, storage);
  for (int64_t label = Label::kFirstBatch; label < call.sizes.rank(); ++label)
    data = data + flat.next_coordinate(call.sizes[label]) * array.strides[label];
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
  const Machine machine = Machine::of(context);
  const DataType rounded = rounded_type(raw.attributes);
  ProductTypes types{storage_of(call.left.tensor->type, rounded),
                     storage_of(call.right.tensor->type, rounded), storage_of(result.type)};
  types.paired =
      machine.multiplies_pairs && gives_bfloat16(types.left) && gives_bfloat16(types.right);
  const ProductLayout layout{
      {call.sizes[Label::kRows], call.sizes[Label::kColumns], call.sizes[Label::kDepth]},
      strides(call.left, Label::kRows, Label::kDepth),
      strides(call.right, Label::kDepth, Label::kColumns),
      strides(call.result, Label::kRows, Label::kColumns),
      types,
      call.sizes.elements(Label::kFirstBatch, call.sizes.rank())};
  const auto block = [&](int64_t workers) {
    return ProductBlocking(layout, std::max<int64_t>(size_of(result.type), 4), machine, workers);
  };
  const Workers workers = context.workers.for_cost(machine.cycles(block(1).work()));
  const ProductBlocking blocking = block(workers.count());
  const auto run = [=](auto type) {
    using T = decltype(type);
    const auto operands = [&](int64_t i) {
      return ProductOperands<T>{matrix_of<T>(call, call.left, types.left, i),
                                matrix_of<T>(call, call.right, types.right, i),
                                matrix_of<T>(call, call.result, types.target, i)};
    };
    run_products<T>(blocking, operands, workers);
  };
  return {types.paired ? "pairs" : "gemm", [&result, run] { with_wide_type(result.type, run); }, "",
          blocking.workspace_bytes(workers.count()), blocking.items()};
}

const RegisterOp kTarget("matmul", plan);

}  // namespace
}  // namespace jaxops::cpu
