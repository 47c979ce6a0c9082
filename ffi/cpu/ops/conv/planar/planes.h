// The planar algorithm's scratch layout. A block of an image is copied into planes: a flat array
// for each channel, holding the block's lines and the halo that the window reaches. A tap is then a
// fixed offset, and no loop needs a bounds check.
#pragma once

#include <numeric>

#include "ffi/cpu/ops/conv/blocking.h"
#include "ffi/cpu/ops/conv/subconv.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {

// Along one axis, tap t reads plane `t % planes`, at `t / planes * shift` past the position. So a
// stride has a plane for each of its phases, and taps too far apart to overlap have one each.
struct PlaneAxis {
  int64_t planes, shift, halo;

  PlaneAxis(const Subconv& subconv, int axis, int64_t block_extent) {
    const int64_t common = std::gcd(subconv.source_step[axis], subconv.tap_step[axis]);
    shift = subconv.tap_step[axis] / common;
    planes = subconv.taps[axis];
    if (shift <= block_extent) planes = std::min(planes, subconv.source_step[axis] / common);
    halo = (subconv.taps[axis] - 1) / planes * shift;
  }
};

// Some lines of positions at one depth. Position (r, c) is at r * pitch + c in a plane, so the halo
// leaves a gap between lines, whose results are computed and discarded.
struct PlanarBlock {
  SubconvView view;
  Spatial at;  // its first position
  int64_t rows, columns, pitch;

  int64_t length() const { return (rows - 1) * pitch + columns; }
};

class PlaneLayout {
 public:
  // Blocks have about `positions` positions.
  PlaneLayout(const Subconv& subconv, int64_t positions, const Spatial& typical_count)
      : subconv_(subconv),
        positions_(positions),
        widest_(subconv.taps[1] > 1 ? std::min<int64_t>(positions, 256) : positions),
        axes_{{{subconv, 0, 0},
               {subconv, 1,
                std::min(typical_count[1],
                         2 * ceil_div(positions, std::min(widest_, typical_count[2])))},
               {subconv, 2, std::min(typical_count[2], widest_)}}} {}

  const PlaneAxis& operator[](int axis) const { return axes_[axis]; }
  // The planes that one source channel takes, and the size of one plane.
  int64_t phases() const { return axes_[0].planes * axes_[1].planes * axes_[2].planes; }
  int64_t plane_size(int64_t halo_rows) const {
    const int64_t pitch = widest_ + axes_[2].halo;
    // An odd number of cache lines spreads the planes over the cache's sets.
    return round_up(std::max(positions_, pitch) + checked_product(halo_rows, pitch) + 48, 32) + 16;
  }

  // An image's positions, cut into columns and then into rows.
  std::pair<Split, Split> cut(const Spatial& count) const {
    const Split columns = Split::at_most(count[2], widest_, 16);
    const int64_t pitch = std::max<int64_t>(columns.largest(), 1) + axes_[2].halo;
    return {Split::at_most(count[1], positions_ / pitch), columns};
  }

  PositionGrid blocks(const ImageList& images) const {
    return PositionGrid(images, [&](const Image& image) {
      const Spatial count = subconv_.view(image).count;
      const auto [rows, columns] = cut(count);
      return volume(count) ? Spatial{count[0], rows.parts, columns.parts} : Spatial{};
    });
  }

  PlanarBlock block(const SubconvView& view, const Spatial& index) const {
    const auto [row_parts, column_parts] = cut(view.count);
    const Range rows = row_parts[index[1]], columns = column_parts[index[2]];
    return {view,
            {index[0], rows.begin, columns.begin},
            rows.size(),
            columns.size(),
            columns.size() + axes_[2].halo};
  }
  PlanarBlock block(const PositionGrid& blocks, int64_t index) const {
    PlanarBlock found;
    blocks.for_runs({index, index + 1}, [&](int64_t image, const Spatial& at, int64_t) {
      found = block(subconv_.view(image), at);
    });
    return found;
  }

 private:
  const Subconv& subconv_;
  int64_t positions_, widest_;
  std::array<PlaneAxis, 3> axes_;
};

// The planes of some source and target channels, and the copies to and from them.
template <typename T>
class PlaneBuffers {
 public:
  PlaneBuffers(const ConvProblem<T>& problem, const Subconv& subconv, const PlaneLayout& layout,
               int64_t sources, int64_t targets);

  // Queues prefetches of the pixels that copying these channels of a block will touch.
  void prefetch_source(Prefetcher& prefetcher, const PlanarBlock& block, Range channels) const;
  void prefetch_target(Prefetcher& prefetcher, const PlanarBlock& block, Range channels) const;

  void read_source(const PlanarBlock& block, Range channels);
  // For the kernel gradient: copies dy, with zeros in the gaps between lines.
  void read_target(const PlanarBlock& block, Range channels);
  // Applies the epilogue, less its bias.
  void write_target(const PlanarBlock& block, Range channels);

  // Counted from the first channel that was copied.
  const T* source(int64_t channel) const { return &sources_[channel * source_size_]; }
  T* target(int64_t channel) const { return &targets_[channel * target_size_]; }
  int64_t target_size() const { return target_size_; }

  // The offsets from a source channel's first plane to each tap of that channel and of the next
  // `channels - 1`.
  const int64_t* offsets(const PlanarBlock& block, int64_t channels);

  // The work of copying a block's channels one way: `rows` lines of `columns`, `step` apart.
  static Work copy_work(const Layer& layer, int64_t width, int64_t channels, int64_t rows,
                        int64_t columns, int64_t step);

 private:
  // A rectangle of one image's pixels, of which only `columns` of `lines` need lie inside it.
  struct Area {
    T* image;
    int64_t width, pixels;           // the image's channels and size
    int64_t first, line_step, step;  // in pixels
    int64_t all_lines, pitch;
    Range lines, columns;
  };

  Area source_area(const PlanarBlock& block, const Spatial& phase) const;
  Area target_area(const PlanarBlock& block) const;
  bool is_planar(const Area& area) const { return channels_first_ || area.width == 1; }
  void enqueue_prefetch(Prefetcher& prefetcher, const Area& area, Range channels) const;
  void list_pixels(const Area& area, T* outside);
  void read(const Area& area, Range channels, T* to, int64_t plane_size);

  const ConvProblem<T>& problem_;
  const Subconv& subconv_;
  const PlaneLayout& layout_;
  bool channels_first_;
  int64_t source_channels_, source_size_, target_size_;
  ScratchBuffer<T> sources_, targets_, zeros_, discard_;
  ScratchBuffer<T*> pixels_;
  std::vector<int64_t> offsets_;
  std::pair<int64_t, int64_t> offsets_for_{};  // the pitch and the channels
};

}  // namespace jaxops::cpu
