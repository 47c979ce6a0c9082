// Divides a batch among threads by the rows of the result. Each pixel then has one writer, and no
// partial sums are needed.
#pragma once

#include <functional>

#include "ffi/cpu/batch/images.h"

namespace jaxops::cpu {

// Where an image lies in one tensor.
struct ImageView {
  Spatial size;
  int64_t start;  // its first pixel

  int64_t pixels() const { return volume(size); }
  // The pixels from one position along the axis to the next.
  int64_t pitch(int axis) const { return axis == 2 ? 1 : axis == 1 ? size[2] : size[1] * size[2]; }
};

// A worker's share of one image: some rows of the target, and some of their channels.
struct ImageSlice {
  ImageView source, target;  // the op writes the target
  Spatial low_padding;
  int axis;  // a row is a position along it; the axes before it are trivial
  Range rows, channels;
  int64_t index;  // the image's
};

struct RowPartition {
  int64_t rank;
  bool transposed = false;    // the targets are the images' inputs, not their outputs
  bool whole_pixels = false;  // every slice has all the channels

  // Runs `fill` on slices that cover the images in `result`, and zeroes its spare rows.
  void write(const ImageList& images, const Tensor& result, const Workers& workers,
             const std::function<void(const ImageSlice&)>& fill) const;
};

}  // namespace jaxops::cpu
