// Cuts a pass into Winograd tiles of m x m outputs, and moves tiles to and from the transformed
// domain. A dilated convolution's tile takes every d-th pixel, so it is an undilated one. A
// strided convolution is a sum over planes of taps, each of which reads every s-th pixel.
#pragma once

#include <atomic>

#include "ffi/cpu/ops/conv/subconv.h"
#include "ffi/cpu/ops/conv/winograd/fallback.h"
#include "ffi/cpu/ops/conv/winograd/transforms.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {

// Transformed values: point p of row r starts at data[p * point_step + r * pitch].
struct Transformed {
  float* data;
  int64_t point_step, pitch;

  // The spare cache line keeps the points of one row out of each other's cache sets.
  static Transformed shaped(int64_t rows, int64_t columns) {
    const int64_t pitch = round_up(columns, kLanes<float>);
    return {nullptr, round_up(rows * pitch, 32) + 16, pitch};
  }
  Transformed in(const Scratch<float>& room) const { return {room.data(), point_step, pitch}; }
  float* at(int64_t point, int64_t row, int64_t column = 0) const {
    return data + point * point_step + row * pitch + column;
  }
};

// Walks the points in order. One moving pointer leaves the compiler no 36 addresses to spill.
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

// Where each pixel of a square starts, or a stand-in for one outside the image.
struct PixelSquare {
  static constexpr int kPitch = 8;
  alignas(64) uintptr_t starts[kPitch][kPitch];

  JAXOPS_INLINE float* operator()(int row, int column) const {
    return reinterpret_cast<float*>(starts[row][column]);
  }

  // Pixel (i, j) is at `first + i * steps.first + j * steps.second`, if it is in both ranges.
  template <int kSize>
  JAXOPS_INLINE void point(const float* base, int64_t first, std::pair<int64_t, int64_t> steps,
                           Range rows, Range columns, const float* outside) {
    using Words = Vec<uintptr_t>;
    constexpr int kCount = kLanes<uintptr_t>;
    unroll<ceil_div(kSize, kCount)>([&](auto part) JAXOPS_LAMBDA {
      const auto j = lane_numbers<uintptr_t>() + int(part) * kCount;
      const auto real = (j >= columns.begin) & (j < columns.end);
      const Words none = uintptr_t(outside) + Words{};
      Words line =
          uintptr_t(base) + sizeof(float) * (uintptr_t(first) + Words(j) * uintptr_t(steps.second));
      unroll<kSize>([&](auto i) JAXOPS_LAMBDA {
        store(&starts[i][part * kCount],
              inside(i - rows.begin, rows.size()) ? (real ? line : none) : none);
        line += sizeof(float) * uintptr_t(steps.first);
      });
    });
  }
};

// If kMeasures, it gives the size of the largest value.
template <typename Transform, bool kMeasures>
[[gnu::noinline]] float spread_pixels(const PixelSquare& pixels, int64_t channels, float* to,
                                      int64_t point_step) {
  Sizes sizes[2] = {};
  for_vectors<float>(channels, [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
    PointCursor out{to + c, point_step};
    transform_square<Transform>(
        [&](auto i, auto j) JAXOPS_LAMBDA {
          const Vec<float> value = load(pixels(i, j) + c, lanes);
          if constexpr (kMeasures) sizes[i % 2] = larger(sizes[i % 2], value);
          return value;
        },
        [&](auto, auto, Vec<float> value) JAXOPS_LAMBDA { store(out.next(), value); });
  });
  return kMeasures ? bit_cast<float>(max_lanes(max(sizes[0], sizes[1]))[0]) : 0;
}

// Says whether the `rows` by `columns` real outputs are in doubt.
template <typename Transform>
[[gnu::noinline]] bool collect_pixels(float* from, int64_t point_step, int64_t channels,
                                      const float* bias, const PixelSquare* residuals, float least,
                                      float most, const PixelSquare& pixels, int64_t rows,
                                      int64_t columns) {
  const Vec<float> low = splat(least), high = splat(most);
  Sizes sizes[Transform::kOut][Transform::kOut], none{};
  keep_in_register(none);  // or this becomes a slow call to memset
  unroll<Transform::kOut * Transform::kOut>(
      [&](auto i) JAXOPS_LAMBDA { sizes[i / Transform::kOut][i % Transform::kOut] = none; });
  for_vectors<float>(channels, [&](int64_t c, auto lanes) JAXOPS_LAMBDA {
    PointCursor in{from + c, point_step};
    const Vec<float> offset = load(bias + c, lanes);
    // The first axis of the transform runs along the stored rows, so the result is transposed.
    transform_square<Transform>([&](auto, auto) JAXOPS_LAMBDA { return load(in.next()); },
                                [&](auto j, auto i, Vec<float> value) JAXOPS_LAMBDA {
                                  sizes[i][j] = larger(sizes[i][j], value);
                                  value += offset;
                                  if (residuals) value += load((*residuals)(i, j) + c, lanes);
                                  store(pixels(i, j) + c, min(high, max(low, value)), lanes);
                                });
  });
  return is_doubtful(sizes, rows, columns);
}

template <int kSide, int kTaps>
class WinogradTiles {
 public:
  static constexpr int kSpan = kSide + kTaps - 1, kPoints = kSpan * kSpan;
  using Transforms = WinogradTransforms<kSpan>;

  static Grid make_grid(const Images& images, const Pass& pass) {
    return Grid(images, [&](const Image& image) {
      const Spatial count = pass.view(image).count;
      return Spatial{count[0], count_tiles(count[1], kSide, pass.tap_step[1]),
                     count_tiles(count[2], kSide, pass.tap_step[2])};
    });
  }

  // `channels` bounds the ranges of channels that will be moved.
  WinogradTiles(const Problem<float>& problem, const Pass& pass, const Grid& grid, int64_t channels)
      : problem_(problem), pass_(pass), grid_(grid), zeros_(channels), unused_(channels) {
    zero(zeros_.data(), channels);
  }

  void select(Range range) {
    tiles_.clear();
    views_.clear();
    views_.reserve(range.size());  // so that the tiles' pointers stay valid
    const auto start = [&](int axis, int64_t index) {
      const int64_t dilation = pass_.tap_step[axis];
      return dilation == 1 ? index * kSide : index / dilation * kSide * dilation + index % dilation;
    };
    int64_t viewed = -1;
    grid_.for_runs(range, [&](int64_t image, const Spatial& at, int64_t length) {
      if (image != viewed) views_.push_back(pass_.view(viewed = image));
      const int64_t row = start(1, at[1]);
      for (int64_t i = 0; i < length; ++i) {
        tiles_.push_back({&views_.back(), {at[0], row, start(2, at[2] + i)}});
      }
    });
  }

  // Notes the pixels that a range of tiles will read and write. Either set of channels may be
  // empty.
  void expect(Lookahead& ahead, Range range, int64_t depth_tap, Range sources,
              Range targets) const {
    if (pass_.tap_step[1] != 1 || pass_.tap_step[2] != 1) return;
    grid_.for_runs(range, [&](int64_t image, const Spatial& index, int64_t length) {
      Spatial at{index[0], index[1] * kSide, index[2] * kSide};
      Run run{pass_.view(image), {}, 0, 0};
      run.source = pass_.source_position(run.view, at);
      run.length = std::min(length * kSide, run.view.count[2] - at[2]);
      if (sources.size() > 0) {
        pass_.expect_source(ahead, problem_.source(), sources, run,
                            {depth_tap, pass_.taps[1] - 1, pass_.taps[2] - 1}, kSide);
      }
      const int64_t end = std::min(at[1] + kSide, run.view.count[1]);
      for (; at[1] < end && targets.size() > 0; ++at[1]) {
        run.target = pass_.target_pixel(run.view, at);
        pass_.expect_target(ahead, problem_.target(), targets, run);
        if (const float* added = problem_.epilogue.residual)
          pass_.expect_target(ahead, added, targets, run);
      }
    });
  }

  // Appends the runs of the first selected tile's outputs `outputs`, numbered row by row.
  void add_runs(Range outputs, std::vector<Run>& runs) const {
    const View& view = *tiles_[0].view;
    for (int64_t i = outputs.begin, length; i < outputs.end; i += length) {
      Spatial at = tiles_[0].at;
      at[1] += i / kSide * pass_.tap_step[1];
      at[2] += i % kSide * pass_.tap_step[2];
      length = pass_.tap_step[2] > 1 ? 1 : std::min(outputs.end - i, kSide - i % kSide);
      if (at[1] >= view.count[1] || at[2] >= view.count[2]) continue;
      runs.push_back({view, pass_.source_position(view, at), pass_.target_pixel(view, at),
                      std::min(length, view.count[2] - at[2])});
    }
  }

  // B x, for one plane of the pass. If kMeasures, it gives the sum over the tiles of the squared
  // product of their largest x and their largest dy, which `spread_target` has noted.
  template <bool kMeasures = false>
  double spread_source(const Pass& plane, Range channels, const Transformed& to) const {
    double mixed = 0;
    const int64_t width = problem_.layer.source_channels();
    const Spatial& step = plane.tap_step;
    for (size_t t = 0; t < tiles_.size(); ++t) {
      const View& view = *tiles_[t].view;
      const Spatial &size = view.source_size, at = plane.source_position(view, tiles_[t].at);
      const Range rows = inside(at[0], size[0]) ? within(at[1], step[1], kSpan, size[1]) : Range{};
      const Range columns = within(at[2], step[2], kSpan, size[2]);
      const bool any = rows.size() > 0 && columns.size() > 0;
      const int64_t pixel =
          any ? view.source_start + (at[0] * size[1] + at[1]) * size[2] + at[2] : 0;
      PixelSquare pixels;
      pixels.point<kSpan>(problem_.source(), pixel * width + channels.begin,
                          {step[1] * size[2] * width, step[2] * width}, rows, columns,
                          zeros_.data());
      const double size_of_x = spread_pixels<typename Transforms::Spread, kMeasures>(
          pixels, channels.size(), to.at(0, t), to.point_step);
      if constexpr (kMeasures) mixed += size_of_x * size_of_x * tiles_[t].square_of_dy;
    }
    return mixed;
  }

  // E_m dy, to columns from `column` on.
  void spread_target(Range channels, const Transformed& to, int64_t column) {
    for (size_t t = 0; t < tiles_.size(); ++t) {
      PixelSquare pixels;
      find_targets(tiles_[t], problem_.target() + channels.begin, zeros_.data(), pixels);
      const double size = spread_pixels<typename Transforms::template Evaluate<kSide, false>, true>(
          pixels, channels.size(), to.at(0, t, column), to.point_step);
      double& square = tiles_[t].square_of_dy;
      if (!(size * size <= square) && square == square) square = size * size;  // NaN stays
    }
  }

  // E_m^T of the products in columns from `column` on, then the epilogue. `doubts` has a flag
  // for each selected tile.
  void collect_target(Range channels, const Transformed& from, int64_t column,
                      std::atomic<bool>* doubts) const {
    const float* bias =
        problem_.epilogue.bias ? problem_.epilogue.bias + channels.begin : zeros_.data();
    const Epilogue<float>& epilogue = problem_.epilogue;
    const Epilogue<float> rest = epilogue.after_clamp();
    for (size_t t = 0; t < tiles_.size(); ++t) {
      PixelSquare pixels, residuals;
      const auto [rows, columns] =
          find_targets(tiles_[t], problem_.target() + channels.begin, unused_.data(), pixels);
      if (epilogue.residual)
        find_targets(tiles_[t], epilogue.residual + channels.begin, zeros_.data(), residuals);
      if (collect_pixels<typename Transforms::template Collect<kSide, false>>(
              from.at(0, t, column), from.point_step, channels.size(), bias,
              epilogue.residual ? &residuals : nullptr, epilogue.low(), epilogue.high(), pixels,
              rows, columns)) {
        doubts[t].store(true, std::memory_order_relaxed);
      }
      Spatial at = tiles_[t].at;
      for (int64_t i = 0; i < rows && !rest.empty(); ++i, at[1] += pass_.tap_step[1]) {
        rest.apply_in_place({problem_.target(), problem_.layer.target_channels(),
                             pass_.target_pixel(*tiles_[t].view, at), columns, pass_.tap_step[2],
                             channels});
      }
    }
  }

 private:
  struct Tile {
    const View* view;
    Spatial at;  // its first output
    double square_of_dy = 0;
  };

  // Gives the rows and the columns that lie in the image.
  JAXOPS_INLINE std::pair<int64_t, int64_t> find_targets(const Tile& tile, const float* base,
                                                         const float* outside,
                                                         PixelSquare& pixels) const {
    const View& view = *tile.view;
    const int64_t width = problem_.layer.target_channels();
    const Range rows = within(tile.at[1], pass_.tap_step[1], kSide, view.count[1]);
    const Range columns = within(tile.at[2], pass_.tap_step[2], kSide, view.count[2]);
    const auto step = [&](int axis) {
      return pass_.tap_step[axis] * pass_.target_step[axis] * width;
    };
    pixels.point<kSide>(base, pass_.target_pixel(view, tile.at) * width,
                        {step(1) * view.target_size[2], step(2)}, rows, columns, outside);
    return {rows.size(), columns.size()};
  }

  const Problem<float>& problem_;
  const Pass& pass_;
  const Grid& grid_;
  Scratch<float> zeros_, unused_;  // what pixels outside the image read and write
  std::vector<View> views_;
  std::vector<Tile> tiles_;
};

}  // namespace jaxops::cpu
