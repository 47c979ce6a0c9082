// Splits a convolution into Winograd tiles of m x m outputs, and transforms them to and from the
// Winograd domain. A dilated convolution's tile takes every d-th pixel, which makes it an undilated
// one. A strided convolution is a sum over subkernels, each of which reads every s-th pixel.
#pragma once

#include <atomic>

#include "ffi/cpu/ops/conv/subconv.h"
#include "ffi/cpu/ops/conv/winograd/fallback.h"
#include "ffi/cpu/ops/conv/winograd/transforms.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {

// Transformed values: point p of row r starts at data[p * point_step + r * pitch].
struct TransformedBuffer {
  float* data;
  int64_t point_step, pitch;

  // The spare cache line keeps the points of one row out of each other's cache sets.
  static TransformedBuffer shaped(int64_t rows, int64_t columns) {
    const int64_t pitch = round_up(columns, kLanes<float>);
    return {nullptr, round_up(rows * pitch, 32) + 16, pitch};
  }
  TransformedBuffer in(const ScratchBuffer<float>& buffer) const {
    return {buffer.data(), point_step, pitch};
  }
  float* at(int64_t point, int64_t row, int64_t column = 0) const {
    return data + point * point_step + row * pitch + column;
  }
};

// Walks the points in order. With one moving pointer, the compiler has no 36 addresses to spill.
struct PointCursor {
  float* at;
  int64_t step;

  JAXOPS_INLINE float* next() {
    float* current = at;
    at += step;
    asm("" : "+r"(at));
    return current;
  }
};

inline int64_t count_tiles(int64_t size, int64_t side, int64_t dilation) {
  const int64_t period = side * dilation;
  return size / period * dilation + std::min(size % period, dilation);
}

// Pointers to the pixels of a square tile. Those outside the image point to a dummy pixel.
struct PixelSquare {
  static constexpr int kPitch = 8;
  alignas(64) uintptr_t starts[kPitch][kPitch];

  template <typename S = float>
  JAXOPS_INLINE S* at(int row, int column) const {
    return reinterpret_cast<S*>(starts[row][column]);
  }

  // Pixel (i, j) is at `first + i * steps.first + j * steps.second`, if it is in both ranges.
  template <int kSize>
  JAXOPS_INLINE void point(Stored<float> base, int64_t first, std::pair<int64_t, int64_t> steps,
                           Range rows, Range columns, const float* outside) {
    using Words = Vec<uintptr_t>;
    const int shift = base.value_bytes() / 2;
    constexpr int kCount = kLanes<uintptr_t>;
    unroll<ceil_div(kSize, kCount)>([&](auto part) JAXOPS_LAMBDA {
      const auto j = lane_numbers<uintptr_t>() + int(part) * kCount;
      const auto valid = (j >= columns.begin) & (j < columns.end);
      const Words none = uintptr_t(outside) + Words{};
      Words line = uintptr_t(base.data()) +
                   ((uintptr_t(first) + Words(j) * uintptr_t(steps.second)) << shift);
      unroll<kSize>([&](auto i) JAXOPS_LAMBDA {
        store(&starts[i][part * kCount],
              inside(i - rows.begin, rows.size()) ? (valid ? line : none) : none);
        line += uintptr_t(steps.first) << shift;
      });
    });
  }
};

// As `for_vectors`, but 16-bit channels must fill whole vectors.
template <typename S, typename Body>
JAXOPS_INLINE void for_channels(int64_t channels, Body&& body) {
  if constexpr (std::is_same_v<S, float>) {
    for_vectors<float>(channels, body);
  } else {
    for (int64_t c = 0; c < channels; c += kLanes<float>) body(c, kLanes<float>);
  }
}

// If kTracksMax, returns the largest magnitude among the values.
template <typename Transform, bool kTracksMax, typename S>
[[gnu::noinline]] float transform_pixels(const PixelSquare& pixels, int64_t channels, float* to,
                                         int64_t point_step) {
  Magnitudes magnitudes[2] = {};
  for_channels<S>(channels, [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
    PointCursor out{to + c, point_step};
    transform_square<Transform>(
        [&](auto i, auto j) JAXOPS_LAMBDA {
          const Vec<float> value = read(pixels.at<S>(i, j) + c, lanes);
          if constexpr (kTracksMax) magnitudes[i % 2] = max_magnitude(magnitudes[i % 2], value);
          return value;
        },
        [&](auto, auto, Vec<float> value) JAXOPS_LAMBDA { store(out.next(), value); });
  });
  return kTracksMax ? bit_cast<float>(max_lanes(max(magnitudes[0], magnitudes[1]))[0]) : 0;
}

// Returns whether the tile needs the fallback. Its first `rows` by `columns` outputs are in the
// image.
template <typename Transform, typename S>
[[gnu::noinline]] bool inverse_transform_pixels(float* from, int64_t point_step, int64_t channels,
                                                const float* bias, const PixelSquare* residuals,
                                                float least, float most, const PixelSquare& pixels,
                                                int64_t rows, int64_t columns) {
  const Vec<float> low = splat(least), high = splat(most);
  Magnitudes magnitudes[Transform::kOut][Transform::kOut], none{};
  keep_in_register(none);  // stops the compiler from calling memset
  unroll<Transform::kOut * Transform::kOut>(
      [&](auto i) JAXOPS_LAMBDA { magnitudes[i / Transform::kOut][i % Transform::kOut] = none; });
  for_channels<S>(channels, [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
    PointCursor in{from + c, point_step};
    const Vec<float> offset = load(bias + c, lanes);
    // The first axis of the transform runs along the stored rows, so the result is transposed.
    transform_square<Transform>([&](auto, auto) JAXOPS_LAMBDA { return load(in.next()); },
                                [&](auto j, auto i, Vec<float> value) JAXOPS_LAMBDA {
                                  magnitudes[i][j] = max_magnitude(magnitudes[i][j], value);
                                  value += offset;
                                  if (residuals) value += read(residuals->at<S>(i, j) + c, lanes);
                                  write(pixels.at<S>(i, j) + c, min(high, max(low, value)), lanes);
                                });
  });
  return tile_needs_fallback(magnitudes, rows, columns);
}

template <int kSide, int kTaps>
class WinogradTiles {
 public:
  static constexpr int kSpan = kSide + kTaps - 1;

  static PositionGrid make_grid(const ImageList& images, const Subconv& subconv) {
    return PositionGrid(images, [&](const Image& image) {
      const Spatial count = subconv.view(image).count;
      return Spatial{count[0], count_tiles(count[1], kSide, subconv.tap_step[1]),
                     count_tiles(count[2], kSide, subconv.tap_step[2])};
    });
  }

  // `channels` bounds the ranges of channels that will be moved.
  WinogradTiles(const ConvProblem<float>& problem, const Subconv& subconv, const PositionGrid& grid,
                int64_t channels)
      : problem_(problem),
        subconv_(subconv),
        grid_(grid),
        channels_(channels),
        zeros_(channels),
        discard_(channels),
        widened_(problem.layer.types.converts() * kSpan * kSpan, channels) {
    zero(zeros_.data(), channels);
  }

  void select(Range range) {
    tiles_.clear();
    views_.clear();
    views_.reserve(range.size());  // so that the tiles' pointers stay valid
    const auto start = [&](int axis, int64_t index) {
      const int64_t dilation = subconv_.tap_step[axis];
      return dilation == 1 ? index * kSide : index / dilation * kSide * dilation + index % dilation;
    };
    int64_t viewed = -1;
    grid_.for_runs(range, [&](int64_t image, const Spatial& at, int64_t length) {
      if (image != viewed) views_.push_back(subconv_.view(viewed = image));
      const int64_t row = start(1, at[1]);
      for (int64_t i = 0; i < length; ++i) {
        tiles_.push_back({&views_.back(), {at[0], row, start(2, at[2] + i)}});
      }
    });
  }

  // Queues prefetches of the pixels that a range of tiles will read and write. Either set of
  // channels may be empty.
  void enqueue_prefetch(Prefetcher& prefetcher, Range range, int64_t depth_tap, Range sources,
                        Range targets) const {
    if (subconv_.tap_step[1] != 1 || subconv_.tap_step[2] != 1) return;
    grid_.for_runs(range, [&](int64_t image, const Spatial& index, int64_t length) {
      Spatial at{index[0], index[1] * kSide, index[2] * kSide};
      PixelRun run{subconv_.view(image), {}, 0, 0};
      run.source = subconv_.source_position(run.view, at);
      run.length = std::min(length * kSide, run.view.count[2] - at[2]);
      if (sources.size() > 0) {
        subconv_.prefetch_source(prefetcher, problem_.source(), sources, run,
                                 {depth_tap, subconv_.taps[1] - 1, subconv_.taps[2] - 1}, kSide);
      }
      const int64_t end = std::min(at[1] + kSide, run.view.count[1]);
      for (; at[1] < end && targets.size() > 0; ++at[1]) {
        run.target = subconv_.target_pixel(run.view, at);
        subconv_.prefetch_target(prefetcher, problem_.target(), targets, run);
        if (const Stored<float> added = problem_.epilogue.residual)
          subconv_.prefetch_target(prefetcher, added, targets, run);
      }
    });
  }

  // Appends the runs of the first selected tile's outputs `outputs`, numbered row by row.
  void add_runs(Range outputs, std::vector<PixelRun>& runs) const {
    const SubconvView& view = *tiles_[0].view;
    for (int64_t i = outputs.begin, length; i < outputs.end; i += length) {
      Spatial at = tiles_[0].at;
      at[1] += i / kSide * subconv_.tap_step[1];
      at[2] += i % kSide * subconv_.tap_step[2];
      length = subconv_.tap_step[2] > 1 ? 1 : std::min(outputs.end - i, kSide - i % kSide);
      if (at[1] >= view.count[1] || at[2] >= view.count[2]) continue;
      runs.push_back({view, subconv_.source_position(view, at), subconv_.target_pixel(view, at),
                      std::min(length, view.count[2] - at[2])});
    }
  }

  // B x, for one subkernel. If kTracksMax, returns the sum over the tiles of (largest x * largest
  // dy) squared. `transform_dy` must have run first, to record the largest dy.
  template <bool kTracksMax = false>
  double transform_source(const Subconv& subkernel, Range channels,
                          const TransformedBuffer& to) const {
    double error_scale = 0;
    const int64_t width = problem_.layer.source_channels();
    const Spatial& step = subkernel.tap_step;
    for (size_t t = 0; t < tiles_.size(); ++t) {
      const SubconvView& view = *tiles_[t].view;
      const Spatial &size = view.source_size, at = subkernel.source_position(view, tiles_[t].at);
      const Range rows = inside(at[0], size[0]) ? within(at[1], step[1], kSpan, size[1]) : Range{};
      const Range columns = within(at[2], step[2], kSpan, size[2]);
      const bool any = rows.size() > 0 && columns.size() > 0;
      const int64_t pixel =
          any ? view.source_start + (at[0] * size[1] + at[1]) * size[2] + at[2] : 0;
      PixelSquare pixels;
      pixels.point<kSpan>(problem_.source(), pixel * width + channels.begin,
                          {step[1] * size[2] * width, step[2] * width}, rows, columns,
                          zeros_.data());
      const double max_x = transform<InputTransform<kSpan>, kTracksMax>(
          problem_.source().storage(), pixels, channels.size(), to.at(0, t), to.point_step);
      if constexpr (kTracksMax) error_scale += max_x * max_x * tiles_[t].max_dy_squared;
    }
    return error_scale;
  }

  // E_m dy, to columns from `column` on.
  void transform_dy(Range channels, const TransformedBuffer& to, int64_t column) {
    for (size_t t = 0; t < tiles_.size(); ++t) {
      PixelSquare pixels;
      find_targets(tiles_[t], problem_.target() + channels.begin, zeros_.data(), pixels);
      const double size = transform<FilterTransform<kSpan, kSide, false>, true>(
          problem_.target().storage(), pixels, channels.size(), to.at(0, t, column), to.point_step);
      double& square = tiles_[t].max_dy_squared;
      if (!(size * size <= square) && square == square) square = size * size;  // NaN stays
    }
  }

  // E_m^T of the products in columns from `column` on, then the epilogue. `needs_fallback` has a
  // flag for each selected tile.
  void write_target(Range channels, const TransformedBuffer& from, int64_t column,
                    std::atomic<bool>* needs_fallback) const {
    const Epilogue<float>& whole = problem_.epilogue;
    const float* bias = whole.bias ? whole.bias + channels.begin : zeros_.data();
    const bool rounds_in_registers =
        problem_.target().storage() == Storage::kBFloat16 && channels.size() % kLanes<float> == 0 &&
        (!whole.residual || whole.residual.storage() == Storage::kBFloat16) &&
        whole.without_clamp().empty();
    using Transform = OutputTransform<kSpan, kSide, false>;
    const auto inverse = rounds_in_registers ? inverse_transform_pixels<Transform, BFloat16>
                                             : inverse_transform_pixels<Transform, float>;
    // Any other 16-bit tile waits in scratch for the rest of its epilogue, and is then rounded.
    const bool narrows =
        !rounds_in_registers && (problem_.target().converts() || whole.residual.converts());
    const bool defers = narrows && whole.residual;
    const Epilogue<float> epilogue = defers ? Epilogue<float>{} : whole;
    const Epilogue<float> remaining = defers ? whole.without_bias() : whole.without_clamp();
    const int64_t size = channels.size(), width = problem_.layer.target_channels();
    for (size_t t = 0; t < tiles_.size(); ++t) {
      PixelSquare pixels, residuals;
      const auto [rows, columns] =
          find_targets(tiles_[t], problem_.target() + channels.begin, discard_.data(), pixels);
      if (narrows) {
        pixels.point<kSide>(widened_.data(), 0, {kSide * size, size}, {0, kSide}, {0, kSide},
                            nullptr);
      }
      if (epilogue.residual)
        find_targets(tiles_[t], epilogue.residual + channels.begin, zeros_.data(), residuals);
      if (inverse(from.at(0, t, column), from.point_step, channels.size(), bias,
                  epilogue.residual ? &residuals : nullptr, epilogue.low(), epilogue.high(), pixels,
                  rows, columns)) {
        needs_fallback[t].store(true, std::memory_order_relaxed);
      }
      Spatial at = tiles_[t].at;
      for (int64_t i = 0; i < rows && (narrows || !remaining.empty());
           ++i, at[1] += subconv_.tap_step[1]) {
        const int64_t step = subconv_.tap_step[2] * subconv_.target_step[2];
        remaining.apply({problem_.target(), width, subconv_.target_pixel(*tiles_[t].view, at),
                         columns, step, channels},
                        pixels.at(int(i), 0), narrows ? size : step * width);
      }
    }
  }

 private:
  struct TilePosition {
    const SubconvView* view;
    Spatial at;  // its first output
    double max_dy_squared = 0;
  };

  // bfloat16 is widened in registers. Compiling that for the rarer types would lengthen the build,
  // so their tile is copied first.
  template <typename Transform, bool kTracksMax>
  float transform(Storage storage, PixelSquare& pixels, int64_t channels, float* to,
                  int64_t point_step) const {
    if (storage == Storage::kBFloat16 && channels % kLanes<float> == 0)
      return transform_pixels<Transform, kTracksMax, BFloat16>(pixels, channels, to, point_step);
    for (int n = 0; storage != Storage::kWide && n < Transform::kIn * Transform::kIn; ++n) {
      uintptr_t& start = pixels.starts[n / Transform::kIn][n % Transform::kIn];
      float* const copy = &widened_[n * channels_];
      Stored<float>(reinterpret_cast<void*>(start), storage).read(copy, {channels});
      start = uintptr_t(copy);
    }
    return transform_pixels<Transform, kTracksMax, float>(pixels, channels, to, point_step);
  }

  // Returns how many of the tile's rows and columns lie in the image.
  JAXOPS_INLINE std::pair<int64_t, int64_t> find_targets(const TilePosition& tile,
                                                         Stored<float> base, const float* outside,
                                                         PixelSquare& pixels) const {
    const SubconvView& view = *tile.view;
    const int64_t width = problem_.layer.target_channels();
    const Range rows = within(tile.at[1], subconv_.tap_step[1], kSide, view.count[1]);
    const Range columns = within(tile.at[2], subconv_.tap_step[2], kSide, view.count[2]);
    const auto step = [&](int axis) {
      return subconv_.tap_step[axis] * subconv_.target_step[axis] * width;
    };
    pixels.point<kSide>(base, subconv_.target_pixel(view, tile.at) * width,
                        {step(1) * view.target_size[2], step(2)}, rows, columns, outside);
    return {rows.size(), columns.size()};
  }

  const ConvProblem<float>& problem_;
  const Subconv& subconv_;
  const PositionGrid& grid_;
  int64_t channels_;
  ScratchBuffer<float> zeros_, discard_;  // what pixels outside the image read and write
  ScratchBuffer<float> widened_;          // a tile of 16-bit pixels
  std::vector<SubconvView> views_;
  std::vector<TilePosition> tiles_;
};

}  // namespace jaxops::cpu
