// FFI arguments of top-k average pooling: the mean of each image row's k largest values, for
// several k. Both calls take their order from `ranked`, and are linear in their first operand.
//
//   topk_avg_pool       (x, ranked, sizes) -> y, whose channels are (channel, k)
//   topk_avg_pool_grad  (dy, ranked, sizes) -> dx
#pragma once

#include "ffi/common/image_map.h"
#include "ffi/common/ragged.h"

namespace jaxops {

struct TopKCall : ImageMapCall {
  const Tensor* ranked;
  RaggedShape input, output;
  RaggedSizes sizes;
  Shape ks;

  TopKCall(const Call& call, bool transposed)
      : ImageMapCall(call, 2 + RaggedSizes::rank_of(call), transposed),
        ranked(&call.operands[1].expect("the ranked values", type, x->shape)),
        input(RaggedShape::decode("x", *x, *x)),
        output(RaggedShape::decode("the output", *y, *x)),
        sizes(RaggedSizes::decode(call, 2, "max_size", *x)),
        ks(call.attributes.integers("ks", -1, 1)) {
    require(sizes.rank == 2, "the images have ", sizes.rank, " axes, not 2");
    require(ks.rank() > 0 && output.channels == checked_product(input.channels, ks.rank()),
            "the output has ", output.channels, " channels, not ", input.channels,
            " for each of ks=", ks);
  }
};

}  // namespace jaxops
