// Builds the list of a batch's images, and checks a ragged batch's sizes against its bounds.
#include "ffi/cpu/batch/images.h"

#include <algorithm>
#include <utility>

namespace jaxops::cpu {
namespace {

bool is_aligned(const Image& image) {
  return image.input == image.output && image.low_padding == Spatial{};
}

// Adds an image to the `used` pixels of a member, and returns where in the member it starts.
int64_t take_rows(const RaggedShape& packed, int64_t image, const Spatial& size, int64_t& used) {
  const int64_t pixels = checked_product(size[0], size[1], size[2]);
  require(pixels <= packed.capacity - used, "images 0 to ", image, " of ", packed.name, " hold ",
          uint64_t(used) + uint64_t(pixels), " pixels, more than capacity=", packed.capacity,
          "; raise the capacity or use fewer images");
  return std::exchange(used, used + pixels);
}

Image under_window(const RaggedWindow& window, int64_t index) {
  Image image{checked_size(window, index), {}};
  for (int axis = 0; axis < 3; ++axis) {
    image.output[axis] = window.axes[axis].output_size(image.input[axis]);
    image.low_padding[axis] = window.axes[axis].low_padding(image.input[axis]);
  }
  return image;
}

bool is_empty(const Image& image) { return volume(image.input) + volume(image.output) == 0; }

}  // namespace

Spatial checked_size(const RaggedSizes& sizes, int64_t image) {
  Spatial size{1, 1, 1};
  for (int axis = 0; axis < 3; ++axis) {
    if (!sizes.operands[axis]) continue;
    size[axis] = sizes.operands[axis]->as<int32_t>()[image];
    if (0 <= size[axis] && size[axis] <= sizes.max_size[axis]) continue;
    const char* name = sizes.name(axis);
    require(size[axis] >= 0, name, "[", image % sizes.images, "]=", size[axis],
            " is negative; use 0 for an empty image");
    fail(name, "[", image % sizes.images, "]=", size[axis], " exceeds max_size, which allows ",
         sizes.max_size[axis], "; raise max_size or shrink the image");
  }
  return size;
}

bool ImageList::one_wide() const {
  const auto is_column = [](const Image& image) {
    return image.input[2] == 1 && image.output[2] == 1 && image.low_padding[2] == 0;
  };
  if (uniform()) return is_column(first_);
  return std::all_of(listed_.begin(), listed_.end(),
                     [&](const Image& image) { return is_column(image) || is_empty(image); });
}

void ImageList::drop_width() {
  for (Image& image : listed_) {
    const int64_t depth = !is_empty(image);
    image.input = without_width(image.input, depth);
    image.output = without_width(image.output, depth);
    image.low_padding = without_width(image.low_padding, 0);
  }
}

ImageList::ImageList(int64_t count, const Spatial& input, const Spatial& output,
                     const Spatial& low_padding)
    : count_(count),
      input_pixels_(checked_product(input[0], input[1], input[2], count)),
      output_pixels_(checked_product(output[0], output[1], output[2], count)),
      first_{input, output, low_padding, 0, 0} {
  aligned_ = is_aligned(first_);
}

ImageList::ImageList(const RaggedShape& input, const RaggedShape& output, int64_t images,
                     Range members, const std::function<Image(int64_t)>& describe)
    : count_(members.size() * images) {
  listed_.reserve(count_);
  for (int64_t member = 0; int64_t(listed_.size()) < count_; ++member) {
    int64_t inputs = 0, outputs = 0;
    for (int64_t i = 0; i < images; ++i) {
      Image image = describe((members.begin + member) * images + i);
      image.input_start = member * input.capacity + take_rows(input, i, image.input, inputs);
      image.output_start = member * output.capacity + take_rows(output, i, image.output, outputs);
      aligned_ = aligned_ && is_aligned(image);
      listed_.push_back(image);
    }
    input_pixels_ += inputs;
    output_pixels_ += outputs;
  }
}

ImageList::ImageList(const RaggedWindow& window, Range members)
    : ImageList(window.input, window.output, window.images, members,
                [&](int64_t index) { return under_window(window, index); }) {}

}  // namespace jaxops::cpu
