// Global max pooling: the largest of each ragged image's pixels, channel by channel.
#include "ffi/common/calls/image_max.h"

#include "ffi/cpu/batch/boxes.h"
#include "ffi/cpu/runtime/op.h"

namespace jaxops::cpu {
namespace {

void run(const ImageMaxCall& call, const Workers& workers) {
  const ImageList images(call.input, call.output, call.sizes.images, {0, call.input.members},
                         [&](int64_t i) { return Image{checked_size(call.sizes, i), {1, 1, 1}}; });
  RowPartition{call.sizes.rank}.write(images, call.target(), workers, [&](const ImageSlice& slice) {
    const auto whole = [&](int axis, int64_t) {
      return Range{0, slice.source.pixels() ? slice.source.size[axis] : 0};
    };
    with_storage_type(call.type,
                      [&](auto type) { max_of_boxes<decltype(type)>(call, slice, whole); });
  });
}

Plan plan(const Call& raw, const Context& context) {
  const ImageMaxCall call(raw);
  const Workers workers = context.workers.for_cost(0.6 * double(call.x->shape.elements()));
  return {"vector", [=] { run(call, workers); }};
}

const RegisterOp kOp("image_max", plan);

}  // namespace
}  // namespace jaxops::cpu
