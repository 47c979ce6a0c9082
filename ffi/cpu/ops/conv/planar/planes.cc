// Copies and transposes blocks of an image to and from the planar algorithm's per-channel planes.
#include "ffi/cpu/ops/conv/planar/planes.h"

#include <cmath>

#include "ffi/cpu/vector/strided.h"
#include "ffi/cpu/vector/transpose.h"

namespace jaxops::cpu {
namespace {

// Calls `body(channel, count, most)` for each vector of channels. `most` is a compile-time bound on
// `count`, since a transpose of few channels is much less work.
template <typename T, typename Body>
JAXOPS_INLINE void for_channel_vectors(Range channels, Body&& body) {
  for (int64_t channel = channels.begin; channel < channels.end; channel += kLanes<T>) {
    const int64_t count = std::min<int64_t>(channels.end - channel, kLanes<T>);
    if constexpr (kLanes<T> >= 8) {
      if (count <= kLanes<T> / 4) {
        body(channel, count, Constant<kLanes<T> / 4>());
        continue;
      }
    }
    if (count <= kLanes<T> / 2) {
      body(channel, count, Constant<kLanes<T> / 2>());
    } else {
      body(channel, count, Constant<kLanes<T>>());
    }
  }
}

template <typename T>
void pixels_to_planes(T* const* pixels, int64_t length, Range channels, T* planes, int64_t size) {
  for (int64_t at = 0; at < length; at += kLanes<T>) {
    for_channel_vectors<T>(channels, [&](int64_t channel, int64_t count, auto most) JAXOPS_LAMBDA {
      Vec<T> rows[kLanes<T>];
      unroll<kLanes<T>>([&](auto i) JAXOPS_LAMBDA {
        rows[i] = load_narrow<most>(pixels[at + i] + channel, count);
      });
      transpose<T>(rows);
      T* to = planes + (channel - channels.begin) * size + at;
      unroll<most>([&](auto i) JAXOPS_LAMBDA {
        if (i < count) store(to + i * size, rows[i]);
      });
    });
  }
}

template <typename T>
void planes_to_pixels(const T* planes, int64_t size, T* const* pixels, int64_t length,
                      Range channels) {
  for (int64_t at = 0; at < length; at += kLanes<T>) {
    for_channel_vectors<T>(channels, [&](int64_t channel, int64_t count, auto most) JAXOPS_LAMBDA {
      Vec<T> rows[kLanes<T>];
      const T* from = planes + (channel - channels.begin) * size + at;
      unroll<most>([&](auto i)
                       JAXOPS_LAMBDA { rows[i] = load(from + (i < count ? i * size : 0)); });
      transpose_first<T, most>(rows);
      unroll<kLanes<T>>([&](auto i) JAXOPS_LAMBDA {
        store_narrow<most>(pixels[at + i] + channel, rows[i], count);
      });
    });
  }
}

}  // namespace

template <typename T>
PlaneBuffers<T>::PlaneBuffers(const ConvProblem<T>& problem, const Subconv& subconv,
                              const PlaneLayout& layout, int64_t sources, int64_t targets)
    : problem_(problem),
      subconv_(subconv),
      layout_(layout),
      channels_first_(problem.layer.channels_first),
      source_channels_(sources),
      source_size_(layout.plane_size(layout[1].halo)),
      target_size_(layout.plane_size(0)),
      sources_(layout.phases(), sources, source_size_),
      targets_(targets, target_size_),
      zeros_(std::max(problem.layer.input_channels, problem.layer.output_channels)),
      discard_(problem.layer.target_channels()),
      pixels_(source_size_) {
  zero(zeros_.data(), std::max(problem.layer.input_channels, problem.layer.output_channels));
}

template <typename T>
auto PlaneBuffers<T>::source_area(const PlanarBlock& block, const Spatial& phase) const -> Area {
  const Spatial &size = block.view.source_size, &step = subconv_.source_step;
  Spatial first = subconv_.source_position(block.view, block.at);
  for (int axis = 0; axis < 3; ++axis) first[axis] += phase[axis] * subconv_.tap_step[axis];
  const int64_t width = problem_.layer.source_channels(), lines = block.rows + layout_[1].halo;
  Area area{problem_.source().wide() + block.view.source_start * width,
            width,
            volume(size),
            0,
            step[1] * size[2],
            step[2],
            lines,
            block.pitch,
            within(first[1], step[1], lines, size[1]),
            within(first[2], step[2], block.pitch, size[2])};
  if (!inside(first[0], size[0]) || area.lines.size() == 0 || area.columns.size() == 0) {
    area.lines = area.columns = {};
    return area;
  }
  area.first = (first[0] * size[1] + first[1]) * size[2] + first[2];
  return area;
}

template <typename T>
auto PlaneBuffers<T>::target_area(const PlanarBlock& block) const -> Area {
  const Spatial &size = block.view.target_size, &step = subconv_.target_step;
  const int64_t width = problem_.layer.target_channels();
  return {problem_.target().wide() + block.view.target_start * width,
          width,
          volume(size),
          subconv_.target_pixel(block.view, block.at) - block.view.target_start,
          step[1] * size[2],
          step[2],
          block.rows,
          block.pitch,
          {0, block.rows},
          {0, block.columns}};
}

template <typename T>
void PlaneBuffers<T>::enqueue_prefetch(Prefetcher& prefetcher, const Area& area,
                                       Range channels) const {
  if (area.lines.size() == 0) return;
  const int64_t first =
      area.first + area.lines.begin * area.line_step + area.columns.begin * area.step;
  const int64_t length = (area.columns.size() - 1) * area.step + 1;
  if (is_planar(area)) {
    for (int64_t channel = channels.begin; channel < channels.end && !prefetcher.full();
         ++channel) {
      prefetcher.add(area.image + channel * area.pixels + first, length, area.lines.size(),
                     area.line_step);
    }
    return;
  }
  for (int64_t line = 0; line < area.lines.size() && !prefetcher.full(); ++line) {
    prefetcher.add(area.image + (first + line * area.line_step) * area.width + channels.begin,
                   channels.size(), length, area.width);
  }
}

template <typename T>
void PlaneBuffers<T>::prefetch_source(Prefetcher& prefetcher, const PlanarBlock& block,
                                      Range channels) const {
  for (int64_t row = 0; row < std::min(layout_[1].planes, subconv_.source_step[1]); ++row) {
    enqueue_prefetch(prefetcher, source_area(block, {layout_[0].planes - 1, row, 0}), channels);
  }
}

template <typename T>
void PlaneBuffers<T>::prefetch_target(Prefetcher& prefetcher, const PlanarBlock& block,
                                      Range channels) const {
  enqueue_prefetch(prefetcher, target_area(block), channels);
}

// Lists pointers to the area's pixels in a plane's order, padded to a whole vector.
template <typename T>
void PlaneBuffers<T>::list_pixels(const Area& area, T* outside) {
  T** const pixels = pixels_.data();
  int64_t done = 0;
  for (int64_t line = area.lines.begin; line < area.lines.end; ++line) {
    const int64_t start = line * area.pitch + area.columns.begin;
    const int64_t pixel = area.first + line * area.line_step + area.columns.begin * area.step;
    list_pointers(pixels + done, start - done, outside, 0);
    list_pointers(pixels + start, area.columns.size(), area.image + pixel * area.width,
                  area.step * area.width);
    done = start + area.columns.size();
  }
  list_pointers(pixels + done, area.all_lines * area.pitch + kLanes<T> - done, outside, 0);
}

template <typename T>
void PlaneBuffers<T>::read(const Area& area, Range channels, T* to, int64_t plane_size) {
  const int64_t length = area.all_lines * area.pitch;
  if (!is_planar(area)) {
    list_pixels(area, zeros_.data());
    return pixels_to_planes(pixels_.data(), length, channels, to, plane_size);
  }
  const int64_t columns = area.columns.size();
  for (int64_t channel = channels.begin; channel < channels.end; ++channel, to += plane_size) {
    // Whole vectors are stored, and what follows overwrites the excess.
    int64_t done = 0;
    for (int64_t line = area.lines.begin; line < area.lines.end; ++line) {
      const int64_t start = line * area.pitch + area.columns.begin;
      const T* from = area.image + (channel * area.pixels + area.first + line * area.line_step +
                                    area.columns.begin * area.step);
      zero(to + done, round_up(start - done, kLanes<T>));
      gather_line(to + start, from, columns, area.step);
      done = start + columns;
    }
    zero(to + done, round_up(length - done + kLanes<T>, kLanes<T>));
  }
}

template <typename T>
void PlaneBuffers<T>::read_source(const PlanarBlock& block, Range channels) {
  T* to = sources_.data();
  Spatial phase;
  for (phase[0] = 0; phase[0] < layout_[0].planes; ++phase[0]) {
    for (phase[1] = 0; phase[1] < layout_[1].planes; ++phase[1]) {
      for (phase[2] = 0; phase[2] < layout_[2].planes; ++phase[2]) {
        read(source_area(block, phase), channels, to, source_size_);
        to += source_channels_ * source_size_;
      }
    }
  }
}

template <typename T>
void PlaneBuffers<T>::read_target(const PlanarBlock& block, Range channels) {
  read(target_area(block), channels, targets_.data(), target_size_);
}

template <typename T>
void PlaneBuffers<T>::write_target(const PlanarBlock& block, Range channels) {
  const Area area = target_area(block);
  const Epilogue<T> remaining = problem_.epilogue.without_bias();
  T* const target = problem_.target().wide();
  if (!is_planar(area)) {
    list_pixels(area, discard_.data());
    planes_to_pixels(targets_.data(), target_size_, pixels_.data(), block.length(), channels);
    for (int64_t line = 0; line < block.rows && !remaining.empty(); ++line) {
      const int64_t first = block.view.target_start + area.first + line * area.line_step;
      remaining.apply_in_place({target, area.width, first, block.columns, area.step, channels});
    }
    return;
  }
  for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
    const int64_t first = (area.image - target) + channel * area.pixels + area.first;
    const T* from = this->target(channel - channels.begin);
    if (area.step == 1) {  // the epilogue then treats a line as one pixel's channels
      remaining.apply({target, 1, first, block.rows, area.line_step, {0, block.columns}}, from,
                      block.pitch);
      continue;
    }
    // Only an input gradient skips pixels, and it has no epilogue.
    for (int64_t line = 0; line < block.rows; ++line, from += block.pitch) {
      T* to = target + first + line * area.line_step;
      for (int64_t column = 0; column < block.columns; ++column)
        to[column * area.step] = from[column];
    }
  }
}

template <typename T>
const int64_t* PlaneBuffers<T>::offsets(const PlanarBlock& block, int64_t channels) {
  const std::pair wanted(block.pitch, channels);
  if (std::exchange(offsets_for_, wanted) == wanted) return offsets_.data();
  offsets_.resize(volume(subconv_.taps) * channels);
  // Calls `body(plane, shift)` for each tap along an axis.
  const auto for_taps = [&](int axis, auto body) JAXOPS_LAMBDA {
    for (int64_t tap = 0, plane = 0, shift = 0; tap < subconv_.taps[axis]; ++tap) {
      body(plane, shift);
      if (++plane == layout_[axis].planes) plane = 0, shift += layout_[axis].shift;
    }
  };
  int64_t* to = offsets_.data();
  for_taps(0, [&](int64_t depth, int64_t) {
    for_taps(1, [&](int64_t row, int64_t down) {
      for_taps(2, [&](int64_t column, int64_t across) {
        const int64_t phase = (depth * layout_[1].planes + row) * layout_[2].planes + column;
        for (int64_t c = 0; c < channels; ++c) {
          *to++ = (phase * source_channels_ + c) * source_size_ + down * block.pitch + across;
        }
      });
    });
  });
  return offsets_.data();
}

template <typename T>
Work PlaneBuffers<T>::copy_work(const Layer& layer, int64_t width, int64_t channels, int64_t rows,
                                int64_t columns, int64_t step) {
  Work work;
  const double values = double(rows * columns), vectors = double(channels) / kLanes<T>;
  if (layer.channels_first || width == 1) {
    work.add(Cost::kPlaneLine, double(channels * rows));
    work.add(Cost::kCopy, values * vectors * double(step <= kWidestShuffle ? step : 0));
    work.add(Cost::kPlaneValue, values * double(channels) * (step > kWidestShuffle));
  } else {
    work.add(Cost::kPlaneLine, double(rows));
    work.add(Cost::kPlanePixel, values * (std::ceil(vectors) + vectors) / 2);
  }
  return work;
}

template class PlaneBuffers<float>;
template class PlaneBuffers<double>;

}  // namespace jaxops::cpu
