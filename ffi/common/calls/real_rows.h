// FFI arguments of the per-pixel ops on a ragged batch. Each is a dense op's call on (*leading,
// capacity, channels), and ends with each member's number of real rows.
//
//   ragged_activation, ragged_softmax, ragged_lrn, and their _grad
#pragma once

#include "ffi/common/ragged.h"

namespace jaxops {

struct RealRowsCall {
  RaggedShape packed;
  const Tensor* real_rows;  // not checked here

  explicit RealRowsCall(const Call& call) : call_(call) {
    require(call.operands.size() >= 2, "the call has ", call.operands.size(),
            " operands; it needs the data and the rows");
    call.expect_counts(call.operands.size(), 1);
    const Tensor& first = call.operands.front();
    packed = RaggedShape::decode("x", first, first);
    for (size_t i = 1; i + 1 < call.operands.size(); ++i) {
      call.operands[i].expect("an operand", first.type, first.shape);
    }
    call.results[0].expect("the result", first.type, first.shape);
    real_rows =
        &call.operands.back().expect("rows", DataType::kInt32, RaggedShape::leading_axes(first));
  }

  // The dense op's call on the first rows of a member.
  Call dense(int64_t member, int64_t rows) const {
    const auto part = [&](const Tensor& whole) {
      const int64_t start = member * packed.capacity * packed.channels * size_of(whole.type);
      return Tensor{
          whole.type, {rows, packed.channels}, whole.data ? whole.as<char>() + start : nullptr};
    };
    Call found{{}, {part(call_.results[0])}, call_.attributes};
    for (size_t i = 0; i + 1 < call_.operands.size(); ++i) {
      found.operands.push_back(part(call_.operands[i]));
    }
    return found;
  }

 private:
  const Call& call_;
};

}  // namespace jaxops
