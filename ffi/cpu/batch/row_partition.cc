// Splits a result's rows, and its channels if there are few rows, into one piece for each task.
#include "ffi/cpu/batch/row_partition.h"

#include <algorithm>
#include <cstring>

namespace jaxops::cpu {
namespace {

constexpr int64_t kChannelMultiple = 32;  // so that two workers seldom share a cache line

class SliceWriter {
 public:
  SliceWriter(const RowPartition& partition, const ImageList& images, const Tensor& result)
      : images_(images),
        result_(result),
        axis_(first_axis(partition.rank)),
        transposed_(partition.transposed) {}

  int64_t count_rows() const {
    if (images_.uniform()) return images_.size() * whole(0).rows.size();
    int64_t rows = 0;
    for (int64_t i = 0; i < images_.size(); ++i) rows += whole(i).rows.size();
    return rows;
  }

  // A row belongs to the piece that holds its first pixel.
  void write_piece(Range pixels, Range channels,
                   const std::function<void(const ImageSlice&)>& fill) const {
    const bool zeroes = channels.begin == 0;
    int64_t done = pixels.begin;
    for (int64_t index = first_ending_after(pixels.begin); index < images_.size(); ++index) {
      ImageSlice slice = whole(index);
      const ImageView& target = slice.target;
      if (target.start >= pixels.end) break;
      if (zeroes) zero_pixels({done, target.start});
      done = target.start + target.pixels();
      if (target.pixels() == 0) continue;
      const auto row_at = [&](int64_t pixel) {
        return std::min(ceil_div(not_negative(pixel - target.start), target.pitch(axis_)),
                        target.size[axis_]);
      };
      slice.rows = {row_at(pixels.begin), row_at(pixels.end)};
      slice.channels = channels;
      if (slice.rows.size() > 0) fill(slice);
    }
    if (zeroes) zero_pixels({done, pixels.end});
  }

 private:
  ImageSlice whole(int64_t index) const {
    const Image image = images_[index];
    ImageView source{image.input, image.input_start}, target{image.output, image.output_start};
    if (transposed_) std::swap(source, target);
    return {source, target, image.low_padding, axis_, {0, target.size[axis_]}, {}, index};
  }

  int64_t first_ending_after(int64_t pixel) const {
    Range left{0, images_.size()};
    while (left.size() > 0) {
      const int64_t middle = left.begin + left.size() / 2;
      const ImageView target = whole(middle).target;
      const bool after = target.start + target.pixels() > pixel;
      left = after ? Range{left.begin, middle} : Range{middle + 1, left.end};
    }
    return left.begin;
  }

  void zero_pixels(Range pixels) const {
    if (pixels.size() <= 0) return;
    const int64_t bytes = result_.shape.dim(-1) * size_of(result_.type);
    std::memset(result_.as<char>() + pixels.begin * bytes, 0, pixels.size() * bytes);
  }

  const ImageList& images_;
  const Tensor& result_;
  int axis_;
  bool transposed_;
};

}  // namespace

void RowPartition::write(const ImageList& images, const Tensor& result, const Workers& workers,
                         const std::function<void(const ImageSlice&)>& fill) const {
  if (result.shape.elements() == 0) return;
  const SliceWriter writer(*this, images, result);
  const int64_t channels = result.shape.dim(-1), pixels = result.shape.elements() / channels;
  const int64_t rows = writer.count_rows();
  // Global pooling of one image has a single row, so there the channels are divided.
  const int64_t parts = std::min(ceil_div(workers.count(), std::max<int64_t>(rows, 1)),
                                 whole_pixels ? 1 : ceil_div(channels, kChannelMultiple));
  // Neighbouring pieces both read the source rows where they meet, so each gets several rows.
  const int64_t pieces =
      std::min(workers.pieces(pixels), workers.count() * ceil_div(rows + 1, 8 * workers.count()));
  workers.for_each(pieces * parts, [&](int64_t i) {
    writer.write_piece(Range{0, pixels}.part(i / parts, pieces),
                       Range{0, channels}.part(i % parts, parts, kChannelMultiple), fill);
  });
}

}  // namespace jaxops::cpu
