// A batch as a list of images, so that one kernel serves dense and ragged batches alike. grid.h and
// row_partition.h divide such a list among threads.
#pragma once

#include <functional>
#include <vector>

#include "ffi/common/ragged.h"
#include "ffi/cpu/runtime/workers.h"

namespace jaxops::cpu {

// One image as an op's input and as its output.
struct Image {
  Spatial input, output, low_padding{};
  int64_t input_start = 0, output_start = 0;  // in pixels from the start of the list's first member
};

// The size of an image, counted across members. Throws if it is negative or breaks its bound.
Spatial checked_size(const RaggedSizes& sizes, int64_t image);

// Drops the width: (depth, height, 1) becomes (`trivial`, depth, height).
constexpr Spatial without_width(const Spatial& values, int64_t trivial) {
  return {trivial, values[0], values[1]};
}

class ImageList {
 public:
  // `count` images of one size.
  ImageList(int64_t count, const Spatial& input, const Spatial& output,
            const Spatial& low_padding = {});
  // Some members of a ragged batch, with `images` in each. `describe(i)` gives all but the starts
  // of image i, counted across members. Throws if the images do not fit a capacity.
  ImageList(const RaggedShape& input, const RaggedShape& output, int64_t images, Range members,
            const std::function<Image(int64_t)>& describe);
  // The same under a window.
  ImageList(const RaggedWindow& window, Range members);

  int64_t size() const { return count_; }
  bool uniform() const { return listed_.empty(); }
  // Spare rows are not counted.
  int64_t input_pixels() const { return input_pixels_; }
  int64_t output_pixels() const { return output_pixels_; }
  // Whether every output has its input's size and no low padding.
  bool aligned() const { return aligned_; }

  // Whether every image that is not empty, and its output, is one pixel wide with no padding there.
  bool one_wide() const;
  // Views a ragged batch's one-pixel-wide images as rows. No pixel moves.
  void drop_width();

  Image operator[](int64_t index) const {
    if (!uniform()) return listed_[index];
    return {first_.input, first_.output, first_.low_padding, index * volume(first_.input),
            index * volume(first_.output)};
  }

 private:
  int64_t count_, input_pixels_ = 0, output_pixels_ = 0;
  bool aligned_ = true;
  Image first_{};
  std::vector<Image> listed_;
};

}  // namespace jaxops::cpu
