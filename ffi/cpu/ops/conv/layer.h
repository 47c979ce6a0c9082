// A convolution's shape, known without its data, and the machine that is to run it.
#pragma once

#include "ffi/common/calls/var_conv.h"
#include "ffi/cpu/batch/images.h"
#include "ffi/cpu/machine.h"

namespace jaxops::cpu {

struct Layer {
  Direction direction;
  Precision precision;
  int64_t rank, groups, input_channels, output_channels;
  Spatial window, strides, dilation;
  int64_t images;
  // For a ragged batch, those of an image that takes an even share of the capacity.
  Spatial typical_input, typical_output, typical_padding;
  bool ragged;
  bool channels_first;  // of x and y; the kernel's layout is always the same
  bool packed;          // a forward pass, whose kernel was reordered beforehand
  Machine machine;

  // `of` also joins and drops axes, where that makes longer lines.
  static Layer unsimplified(const ConvCall& call, const Context& context);
  static Layer of(const ConvCall& call, const Context& context);
  static Layer of(const VarConvCall& call, const Context& context);

  // Kernels run along the last axis, so images one pixel wide are better seen lying down. A
  // ragged batch turns only as it runs, after its kernel is chosen, so volumes are left alone.
  bool could_drop_width(const ImageList& of) const {
    return (ragged ? rank == 2 : rank > 1) && window[2] == 1 && of.one_wide();
  }
  void drop_width();

  // Forward and the kernel gradient slide over x, the "source", with y as the "target". The
  // input gradient slides over dy and makes dx.
  bool is_input_grad() const { return direction == Direction::kInputGrad; }
  bool is_kernel_grad() const { return direction == Direction::kKernelGrad; }
  int64_t source_channels() const { return is_input_grad() ? output_channels : input_channels; }
  int64_t target_channels() const { return is_input_grad() ? input_channels : output_channels; }
  int64_t group_sources() const { return source_channels() / groups; }
  int64_t group_targets() const { return target_channels() / groups; }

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
