// A convolution's geometry: its shapes, strides and padding, and the CPU that it is planned for.
#pragma once

#include "ffi/common/calls/var_conv.h"
#include "ffi/cpu/batch/images.h"
#include "ffi/cpu/machine.h"

namespace jaxops::cpu {

// How each tensor is stored.
struct LayerTypes {
  Storage x = Storage::kWide, w = Storage::kWide, y = Storage::kWide, residual = Storage::kWide;

  bool converts() const {
    return x != Storage::kWide || w != Storage::kWide || y != Storage::kWide ||
           residual != Storage::kWide;
  }
};

struct Layer {
  Direction direction;
  Precision precision;
  LayerTypes types;
  int64_t rank, groups, input_channels, output_channels;
  Spatial window, strides, dilation;
  int64_t images;
  // For a ragged batch, those of an image that takes an even share of the capacity.
  Spatial typical_input, typical_output, typical_padding;
  bool ragged;
  bool may_pad;  // a ragged layer with explicit padding, which its typical image may not show
  bool channels_first;  // of x and y; the kernel's layout is always the same
  bool packed;          // a forward pass with a prepacked kernel
  bool in_panels;       // w lies as `direct` packs it, which Winograd can also transform
  bool paired;          // each of x's channels here is two of bfloat16, as in the packed kernel
  Machine machine;

  // `of` also merges and drops axes, where that makes the last axis longer.
  static Layer unsimplified(const ConvCall& call, const Context& context);
  static Layer of(const ConvCall& call, const Context& context);
  static Layer of(const VarConvCall& call, const Context& context);

  // Kernels loop along the last axis, so an image one pixel wide is better viewed as one row. A
  // ragged batch's widths are known only after its algorithm is chosen, which must then serve it
  // either way. So it must be 2-D, with no stride or dilation that dropping would hide.
  bool could_drop_width(const ImageList& of) const {
    const bool is_plain = rank == 2 && strides[2] == 1 && dilation[2] == 1;
    return (ragged ? is_plain : rank > 1) && window[2] == 1 && of.one_wide();
  }
  void drop_width();

  // The source is the tensor that the window slides over, and the target has one pixel for each of
  // its positions. They are x and y, except in the input gradient, where they are dy and dx.
  bool is_input_grad() const { return direction == Direction::kInputGrad; }
  bool is_kernel_grad() const { return direction == Direction::kKernelGrad; }
  int64_t source_channels() const { return is_input_grad() ? output_channels : input_channels; }
  int64_t target_channels() const { return is_input_grad() ? input_channels : output_channels; }
  // The channels in one group.
  int64_t group_sources() const { return source_channels() / groups; }
  int64_t group_targets() const { return target_channels() / groups; }

  const Spatial& target_size(const Image& image) const {
    return is_input_grad() ? image.input : image.output;
  }
  // Whether both tensors that are multiplied give bfloat16. A prepacked kernel had x's type.
  bool multiplies_bfloat16() const {
    return gives_bfloat16(is_input_grad() ? types.y : types.x) &&
           (packed || gives_bfloat16(is_kernel_grad() ? types.y : types.w));
  }

  int first_axis() const { return 3 - int(rank); }
  int64_t extent(int axis) const { return (window[axis] - 1) * dilation[axis] + 1; }
  // These lines of the target along the first axis, and the source's that they read, as an image of
  // their own. It may have no source.
  Image band_of(Image image, Range lines) const;

  int64_t taps() const { return volume(window); }
  int64_t kernel_size() const { return taps() * (input_channels / groups) * output_channels; }
  double input_pixels() const { return double(images) * double(volume(typical_input)); }
  double output_pixels() const { return double(images) * double(volume(typical_output)); }
  double values() const {
    return input_pixels() * double(input_channels) + output_pixels() * double(output_channels);
  }
  bool unit_strides() const { return strides == Spatial{1, 1, 1}; }
  ImageList typical_images() const {
    return {images, typical_input, typical_output, typical_padding};
  }
};

}  // namespace jaxops::cpu
