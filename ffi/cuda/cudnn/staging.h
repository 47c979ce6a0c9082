// Moves tensors between jaxops's layouts and cuDNN's, through scratch where the two differ.
#pragma once

#include "ffi/cuda/cudnn/descriptors.h"
#include "ffi/cuda/layout.h"

namespace jaxops::cuda::cudnn {

// Slices of x or y, of up to `problem.batch` images. cuDNN sees them padded or cropped to
// `frame`, in the problem's layout, and 16-byte aligned.
class StagedImages {
 public:
  StagedImages(const Device& device, const Problem& problem, int64_t channels, const Spatial& size,
               const Spatial& frame, const Spatial& shift = {})
      : device_(device),
        type_(problem.type),
        channels_first_(problem.channels_first),
        reframed_(size != frame || shift != Spatial{}),
        channels_(channels),
        pixel_bytes_(channels * size_of(type_)),
        capacity_(problem.batch),
        size_(size),
        frame_(frame),
        shift_(shift) {}

  // Of one of our images.
  int64_t bytes() const { return volume(size_) * pixel_bytes_; }

  // Where cuDNN reads or writes the images that we keep at `ours`.
  void* place(void* ours) { return channels_first_ ? scratch(transposed_) : framed(ours); }

  // Allocates now the copies that `send` and `receive` will need.
  void reserve(void* ours) {
    framed(ours);
    place(ours);
  }

  void* send(void* ours, int64_t images) {
    if (framed(ours) != ours) {
      reframe(device_, ours, size_, framed(ours), frame_, shift_, images, pixel_bytes_);
    }
    if (channels_first_) {
      transpose(device_, type_, framed(ours), place(ours), images, volume(frame_), channels_);
    }
    return place(ours);
  }

  void receive(void* ours, int64_t images) {
    if (channels_first_) {
      transpose(device_, type_, place(ours), framed(ours), images, channels_, volume(frame_));
    }
    if (framed(ours) != ours) {
      reframe(device_, framed(ours), frame_, ours, size_, {-shift_[0], -shift_[1], -shift_[2]},
              images, pixel_bytes_);
    }
  }

 private:
  void* framed(void* ours) {
    return reframed_ || !(channels_first_ || aligned(ours)) ? scratch(framed_) : ours;
  }
  void* scratch(void*& slot) {
    if (!slot) slot = device_.allocate(capacity_ * volume(frame_) * pixel_bytes_);
    return slot;
  }

  const Device& device_;
  const DataType type_;
  const bool channels_first_, reframed_;
  const int64_t channels_, pixel_bytes_, capacity_;
  const Spatial size_, frame_, shift_;
  void *framed_ = nullptr, *transposed_ = nullptr;
};

// Ours is (taps, inputs, outputs). cuDNN's is (outputs, taps, inputs), or (outputs, inputs, taps).
class StagedKernel {
 public:
  StagedKernel(const Device& device, const Problem& problem)
      : device_(device),
        type_(problem.type),
        taps_(volume(problem.window)),
        inputs_(problem.input_channels / problem.groups),
        outputs_(problem.output_channels),
        by_output_(device.allocate(bytes())),
        place_(problem.channels_first ? device.allocate(bytes()) : by_output_) {}

  int64_t bytes() const { return taps_ * inputs_ * outputs_ * size_of(type_); }
  void* place() const { return place_; }

  void send(const void* ours) const {
    transpose(device_, type_, ours, by_output_, 1, taps_ * inputs_, outputs_);
    if (place_ != by_output_)
      transpose(device_, type_, by_output_, place_, outputs_, taps_, inputs_);
  }

  void receive(void* ours) const {
    if (place_ != by_output_)
      transpose(device_, type_, place_, by_output_, outputs_, inputs_, taps_);
    transpose(device_, type_, by_output_, ours, 1, outputs_, taps_ * inputs_);
  }

 private:
  const Device& device_;
  const DataType type_;
  const int64_t taps_, inputs_, outputs_;
  void *const by_output_, *const place_;
};

}  // namespace jaxops::cuda::cudnn
