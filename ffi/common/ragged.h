// FFI arguments that describe a ragged batch. Its shapes are checked here; the images' sizes are
// data, and are checked when the call runs.
#pragma once

#include "ffi/common/call.h"
#include "ffi/common/spatial.h"
#include "ffi/common/window.h"

namespace jaxops {

// The shape of a ragged operand or result, (*leading, capacity, channels).
struct RaggedShape {
  const char* name;  // for errors
  int64_t members, capacity, channels;

  // `data` must have the leading axes and the type of `like`.
  static RaggedShape decode(const char* name, const Tensor& data, const Tensor& like) {
    const Shape leading = leading_axes(like);
    const Shape& shape = data.expect_floats(name, 2).shape;
    const RaggedShape packed{name, leading.elements(), shape.dim(-2), shape.dim(-1)};
    data.expect(name, like.type, leading.then({packed.capacity, packed.channels}));
    require(packed.capacity <= kMaxExtent, "a capacity exceeds ", kMaxExtent,
            " rows; split the batch");
    return packed;
  }

  static Shape leading_axes(const Tensor& data) {
    return data.expect_floats("x", 2).shape.first(data.shape.rank() - 2);
  }
};

// The operands that give each image's size, one for each spatial axis. The arrays are in
// `Spatial`'s order, and are plain ones so that device code can index them.
struct RaggedSizes {
  int64_t rank;                    // 1 to 3
  int64_t images;                  // in each member
  const int32_t* sizes[3];         // (members, images); null along a trivial axis
  int64_t max_size[3];             // kMaxExtent if there is no bound
  const Tensor* operands[3] = {};  // of `sizes`, for the CPU, whose plans outlive the buffers

  // The bound attribute has an entry for each axis, which is -1 if that axis is unbounded.
  static int64_t rank_of(const Call& call, const char* bound = "max_size") {
    const Shape& bounds = call.attributes.integers(bound, -1, -1);
    require(1 <= bounds.rank() && bounds.rank() <= 3, bound, "=", bounds,
            " must have 1 to 3 entries");
    return bounds.rank();
  }

  // From the operands that start at `first`, with the bound in the attribute of that name.
  static RaggedSizes decode(const Call& call, size_t first, const char* bound, const Tensor& data) {
    const Shape& given = call.operands.at(first).shape;
    RaggedSizes found{rank_of(call, bound), given.rank() ? given.dim(-1) : 0, {}, {1, 1, 1}};
    const Shape shape = RaggedShape::leading_axes(data).then({found.images});
    const Shape& bounds = call.attributes.integers(bound, found.rank, -1);
    for (int i = 0, axis = first_axis(found.rank); axis < 3; ++i, ++axis) {
      const Tensor& operand = call.operands.at(first + i);
      found.sizes[axis] = operand.expect(found.name(axis), DataType::kInt32, shape).as<int32_t>();
      found.operands[axis] = &operand;
      found.max_size[axis] = bounds[i] < 0 ? kMaxExtent : bounds[i];
    }
    return found;
  }

  const char* name(int axis) const {
    constexpr const char* kNames[] = {"depths", "heights", "widths"};
    return rank == 1 ? "lengths" : kNames[axis];
  }

  // Not checked. The image is counted across members.
  JAXOPS_HOST_DEVICE int64_t size(int axis, int64_t image) const {
    return sizes[axis] ? sizes[axis][image] : 1;
  }
};

// A window that slides over images of those sizes.
struct RaggedWindow : RaggedSizes {
  WindowAxis axes[3];
  RaggedShape input, output;

  // The sizes are the operands from `first` on. The channels of x and y are not checked.
  static RaggedWindow decode(const Call& call, size_t first, const Tensor& x, const Tensor& y) {
    RaggedWindow window{RaggedSizes::decode(call, first, "max_size", x),
                        {},
                        RaggedShape::decode("x", x, x),
                        RaggedShape::decode("the output", y, x)};
    const Attributes& attributes = call.attributes;
    const int64_t rank = window.rank;
    for (int i = 0; i < rank; ++i) {
      WindowAxis& axis = window.axes[first_axis(rank) + i];
      axis = {attributes.integers("window", rank, 1)[i],
              attributes.integers("strides", rank, 1)[i],
              attributes.integers("dilation", rank, 1)[i],
              attributes.choice<Padding>(
                  "padding", {"EXPLICIT", "SAME", "SAME_LOWER", "CENTERED", "PADDLE_LITE"}),
              attributes.integers("low_padding", rank, -kMaxExtent)[i],
              attributes.integers("high_padding", rank, -kMaxExtent)[i],
              attributes.flag("ceil_mode")};
      require(axis.extent() <= kMaxExtent, "the dilated window exceeds ", kMaxExtent, " pixels");
    }
    checked_product(window.axes[0].taps, window.axes[1].taps, window.axes[2].taps);
    return window;
  }

  JAXOPS_HOST_DEVICE int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }

  // One field of every axis, as in `each(&WindowAxis::stride)`.
  Spatial each(int64_t WindowAxis::* field) const {
    return {axes[0].*field, axes[1].*field, axes[2].*field};
  }
};

}  // namespace jaxops
