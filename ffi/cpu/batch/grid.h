// A flat index over the positions (pixels, tiles or lines) of all images, so that work can be split
// anywhere, whatever the images' sizes.
#pragma once

#include <algorithm>
#include <vector>

#include "ffi/cpu/batch/images.h"
#include "ffi/cpu/runtime/workers.h"

namespace jaxops::cpu {

class PositionGrid {
 public:
  // `count(image)` gives an image's positions along each axis.
  template <typename Count>
  PositionGrid(const ImageList& images, Count&& count) {
    if (images.uniform()) {
      counts_.push_back(count(images[0]));
      size_ = volume(counts_[0]) * images.size();
      return;
    }
    counts_.reserve(images.size());
    ends_.reserve(images.size());
    for (int64_t i = 0; i < images.size(); ++i) {
      counts_.push_back(count(images[i]));
      ends_.push_back(size_ += volume(counts_.back()));
    }
  }

  int64_t size() const { return size_; }

  // Calls `run(image, at, length)` for each run of the range: consecutive positions along an
  // image's last axis.
  template <typename Run>
  void for_runs(Range range, Run&& run) const {
    if (range.size() <= 0) return;
    const bool uniform = ends_.empty();
    int64_t image = uniform
                        ? range.begin / volume(counts_[0])
                        : std::upper_bound(ends_.begin(), ends_.end(), range.begin) - ends_.begin();
    Spatial count = counts_[uniform ? 0 : image];
    const int64_t within =
        range.begin - (uniform ? image * volume(count) : ends_[image] - volume(count));
    Spatial at{within / count[2] / count[1], within / count[2] % count[1], within % count[2]};
    for (int64_t left = range.size();;) {
      const int64_t length = std::min(left, count[2] - at[2]);
      run(image, at, length);
      if ((left -= length) == 0) return;
      at[2] = 0;
      if (++at[1] < count[1]) continue;
      at[1] = 0;
      if (++at[0] < count[0]) continue;
      at[0] = 0;
      do {
        ++image;
        count = counts_[uniform ? 0 : image];
      } while (volume(count) == 0);
    }
  }

 private:
  std::vector<Spatial> counts_;
  std::vector<int64_t> ends_;  // empty for a uniform batch
  int64_t size_ = 0;
};

constexpr bool inside(int64_t position, int64_t size) {
  return uint64_t(position) < uint64_t(size);
}

// Of `count` positions `step` apart from `first`, those in [0, size).
inline Range within(int64_t first, int64_t step, int64_t count, int64_t size) {
  const auto reaching = [&](int64_t at) {
    if (at <= first) return int64_t(0);
    if (at > first + (count - 1) * step) return count;
    return step == 1 ? at - first : ceil_div(at - first, step);
  };
  return {reaching(0), reaching(size)};
}

}  // namespace jaxops::cpu
