// Depthwise convolution, vectorised over channels, with a tile of a few neighbouring pixels in
// registers.
//
// The source is read through an indirection buffer, which points at a pixel of zeros for the
// padding. It is built once for a tile and serves all its channels, so memory is read in order.
#include "ffi/cpu/ops/conv/depthwise/unrolled.h"
#include "ffi/cpu/ops/conv/subconv.h"
#include "ffi/cpu/runtime/partial_sums.h"
#include "ffi/cpu/vector/strided.h"

namespace jaxops::cpu {
namespace {

constexpr int kPixels = 8;

// The indirection buffer of one tile. With kStep 1 or 2, pixel p's tap t is entry p * kStep + t of
// a line, and neighbouring pixels share their loads. With kStep 0, for other strides and dilations,
// it is entry t * kPixels + p.
template <typename T, int kStep>
class DepthwiseWindow {
 public:
  // The cache lines of source and target that one vector of channels is the first to touch.
  static constexpr int64_t kNewCacheLines = kPixels * (kStep == 2 ? 5 : 2) * kVectorBytes / 64 + 1;

  DepthwiseWindow(const ConvProblem<T>& problem, const Subconv& subconv)
      : subconv_(subconv),
        source_(problem.source().wide()),
        channels_(problem.layer.input_channels),
        taps_(subconv.taps[2]),
        line_size_(kStep ? (kPixels - 1) * kStep + taps_ : kPixels * taps_),
        tap_step_(taps_ > 1 ? (subconv.kernel_tap(1) - subconv.kernel_tap(0)) * channels_ : 0),
        zeros_(channels_),
        entries_(subconv.taps[0], subconv.taps[1], line_size_) {
    zero(zeros_.data(), channels_);
    for (int64_t tap = 0; tap < volume(subconv.taps); tap += taps_) {
      kernel_offsets_.push_back(subconv.kernel_tap(tap) * channels_);
    }
  }

  // Keeps the lines of the window that lie in the image.
  void start(const PixelRun& run) {
    lines_.clear();
    for (int64_t i = 0; i < subconv_.taps[0]; ++i) {
      for (int64_t j = 0; j < subconv_.taps[1]; ++j) {
        const int64_t line = run.view.source_line(run.source[0] + i * subconv_.tap_step[0],
                                                  run.source[1] + j * subconv_.tap_step[1]);
        if (line < 0) continue;
        lines_.push_back({source_ + line * channels_, kernel_offsets_[i * subconv_.taps[1] + j]});
      }
    }
  }

  void move_to(const PixelRun& run, int64_t pixel) {
    const int64_t first = run.source[2] + pixel * subconv_.source_step[2];
    const int64_t columns = run.view.source_size[2], channels = channels_, size = line_size_;
    const T* const zeros = zeros_.data();
    const T** entry = entries_.data();
    const bool within_line = kStep && first >= 0 && first + size <= columns;
    for (const Line& line : lines_) {
      if (within_line) {
        list_pointers(std::exchange(entry, entry + size), size, line.source + first * channels,
                      channels);
        continue;
      }
      for (int64_t i = 0; i < size; ++i) {
        const int64_t column = first + (kStep ? i
                                              : i / kPixels * subconv_.tap_step[2] +
                                                    i % kPixels * subconv_.source_step[2]);
        *entry++ = inside(column, columns) ? line.source + column * channels : zeros;
      }
    }
  }

  // Calls `visit(count, offset, each)` for groups of `count` neighbouring taps, the first at
  // `offset` in the kernel. `each(use)` calls `use(pixel, tap, value)` for the group's products.
  template <typename Lanes, typename Visit>
  JAXOPS_INLINE void for_taps(int64_t channel, Lanes lanes, Visit&& visit) const {
    const T* const* entries = entries_.data();
    for (const Line& line : lines_) {
      const auto group = [&](auto count, int64_t tap) JAXOPS_LAMBDA {
        const T* const* from = entries + tap * (kStep ? 1 : kPixels);
        visit(count, line.kernel + tap * tap_step_ + channel, [&](auto use) JAXOPS_LAMBDA {
          constexpr int kCount = decltype(count)::value, kApart = kStep ? kStep : 1;
          unroll<(kPixels - 1) * kApart + kCount>([&](auto i) JAXOPS_LAMBDA {
            const Vec<T> value = load(from[i] + channel, lanes);
            unroll<kCount>([&](auto t) JAXOPS_LAMBDA {
              constexpr int kStart = decltype(i)::value - decltype(t)::value;
              if constexpr (kStart >= 0 && kStart % kApart == 0 && kStart / kApart < kPixels) {
                use(Constant<kStart / kApart>(), t, value);
              }
            });
          });
        });
      };
      int64_t tap = 0;
      if constexpr (kStep > 0) {
        for (; tap + 3 <= taps_; tap += 3) group(Constant<3>(), tap);
      }
      for (; tap < taps_; ++tap) group(Constant<1>(), tap);
      entries += line_size_;
    }
  }

  int64_t tap_step() const { return tap_step_; }

 private:
  struct Line {
    const T* source;
    int64_t kernel;
  };

  const Subconv& subconv_;
  const T* source_;
  int64_t channels_, taps_, line_size_, tap_step_;
  ScratchBuffer<T> zeros_;
  ScratchBuffer<const T*> entries_;
  std::vector<int64_t> kernel_offsets_;
  std::vector<Line> lines_;
};

// Calls `body(window, pixel, count, prefetcher)` for each tile of up to kPixels target pixels.
// `prefetcher` holds the memory of the tiles that follow.
template <typename T, typename Body>
void for_tiles(const ConvProblem<T>& problem, const Subconv& subconv, const PositionGrid& positions,
               Range range, Body&& body) {
  const Range channels{0, problem.layer.input_channels};
  const auto sweep = [&](auto window) {
    constexpr int64_t kBatch = 4096;
    // With few channels, it is cheaper to queue the prefetches of several tiles at once.
    const int64_t span = kPixels * ceil_div(256, channels.size());
    std::vector<PixelRun> runs;
    Prefetcher prefetcher;
    for (int64_t first = range.begin; first < range.end; first += kBatch) {
      subconv.find_runs(positions, {first, std::min(first + kBatch, range.end)}, runs);
      for (size_t r = 0; r < runs.size(); ++r) {
        const PixelRun& run = runs[r];
        window.start(run);
        for (int64_t pixel = 0, next = 0; pixel < run.length; pixel += kPixels) {
          window.move_to(run, pixel);
          if (pixel == next && ((next += span) < run.length || r + 1 < runs.size())) {
            const PixelRun upcoming = next < run.length ? subconv.sub_run(run, next, span)
                                                        : subconv.sub_run(runs[r + 1], 0, span);
            prefetcher.clear();
            if (!problem.cached.source)
              subconv.prefetch_source(prefetcher, problem.source(), channels, upcoming,
                                      subconv.last_tap());
            if (!problem.cached.target)
              subconv.prefetch_target(prefetcher, problem.target(), channels, upcoming);
          }
          body(window, run.target + pixel * subconv.target_step[2],
               std::min<int64_t>(kPixels, run.length - pixel), prefetcher);
        }
      }
    }
  };
  if (subconv.tap_step[2] != 1 || subconv.source_step[2] > 2)
    return sweep(DepthwiseWindow<T, 0>(problem, subconv));
  if (subconv.source_step[2] == 2) return sweep(DepthwiseWindow<T, 2>(problem, subconv));
  sweep(DepthwiseWindow<T, 1>(problem, subconv));
}

template <typename T, typename AnyWindow>
[[gnu::noinline]] void convolve(const AnyWindow& window, const T* kernel, const Epilogue<T>& fused,
                                T* target, int64_t channels, int64_t pitch, int64_t count,
                                Prefetcher& prefetcher) {
  const int64_t tap_step = window.tap_step();
  const T* const bias = fused.bias;
  const Vec<T> low = splat(T(fused.low())), high = splat(T(fused.high()));
  for_vectors<T>(channels, [&](int64_t channel, auto lanes) JAXOPS_LAMBDA {
    prefetcher.fetch(AnyWindow::kNewCacheLines);
    Vec<T> sums[kPixels];
    const Vec<T> start = bias ? sum_from(load(bias + channel, lanes)) : Vec<T>{};
    unroll<kPixels>([&](auto p) JAXOPS_LAMBDA { sums[p] = start; });
    window.for_taps(channel, lanes, [&](auto taps, int64_t offset, auto each) JAXOPS_LAMBDA {
      Vec<T> weights[decltype(taps)::value];
      unroll<decltype(taps)::value>(
          [&](auto t) JAXOPS_LAMBDA { weights[t] = load(kernel + offset + t * tap_step, lanes); });
      each([&](auto p, auto t, Vec<T> value) JAXOPS_LAMBDA { sums[p] += value * weights[t]; });
    });
    unroll<kPixels>([&](auto p) JAXOPS_LAMBDA {
      if (p < count) store(target + p * pitch + channel, min(high, max(low, sums[p])), lanes);
    });
  });
}

// One tile's share of the kernel gradient. `count` is a compile-time constant for full tiles.
// Pixels past it are skipped, not weighted by zero, which would turn an infinity beside them into
// NaN.
template <typename T, typename AnyWindow, typename Count>
[[gnu::noinline]] void correlate(const AnyWindow& window, const T* dy, T* dw, int64_t channels,
                                 Count count, Prefetcher& prefetcher) {
  const int64_t tap_step = window.tap_step();
  for_vectors<T>(channels, [&](int64_t channel, auto lanes) JAXOPS_LAMBDA {
    prefetcher.fetch(AnyWindow::kNewCacheLines);
    Vec<T> factors[kPixels];
    unroll<kPixels>([&](auto p) JAXOPS_LAMBDA {
      factors[p] = p < count ? load(dy + p * channels + channel, lanes) : Vec<T>{};
    });
    window.for_taps(channel, lanes, [&](auto taps, int64_t offset, auto each) JAXOPS_LAMBDA {
      Vec<T> sums[decltype(taps)::value] = {};
      each([&](auto p, auto t, Vec<T> value) JAXOPS_LAMBDA {
        if (p < count) sums[t] += value * factors[p];
      });
      unroll<decltype(taps)::value>([&](auto t) JAXOPS_LAMBDA {
        T* to = dw + offset + t * tap_step;
        store(to, load(to, lanes) + sums[t], lanes);
      });
    });
  });
}

constexpr int64_t kMinPixelsPerPart = 512;

template <typename T>
void run_kernel_gradient(const ConvProblem<T>& problem, const Workers& workers) {
  const Subconv subconv(problem.layer, problem.images);
  const PositionGrid positions = subconv.positions();
  const int64_t channels = problem.layer.input_channels, size = problem.layer.kernel_size();
  const int64_t parts = count_parts(positions.size(), kMinPixelsPerPart, 1, workers.count());
  const PartialSums<T> partial(problem.w, size, parts);
  workers.for_each(parts, [&](int64_t part) {
    // Sums of a few thousand pixels at a time keep the rounding error from growing with the batch.
    constexpr int64_t kBatch = 4096;
    const ScratchBuffer<T> sums(size);
    zero(partial[part], size);
    const Range range = Range{0, positions.size()}.part(part, parts);
    for (int64_t first = range.begin; first < range.end; first += kBatch) {
      zero(sums.data(), size);
      for_tiles(problem, subconv, positions, {first, std::min(first + kBatch, range.end)},
                [&](const auto& window, int64_t pixel, int64_t count, Prefetcher& prefetcher) {
                  const T* dy = problem.y.wide() + pixel * channels;
                  if (count < kPixels)
                    return correlate(window, dy, sums.data(), channels, count, prefetcher);
                  correlate(window, dy, sums.data(), channels, Constant<kPixels>(), prefetcher);
                });
      accumulate(partial[part], sums.data(), size);
    }
  });
  partial.add_up(workers);
}

template <typename T>
void run(const ConvProblem<T>& problem, const Workers& workers) {
  if (problem.layer.is_kernel_grad()) return run_kernel_gradient(problem, workers);
  const int64_t channels = problem.layer.input_channels;
  // A residual is rare here, so it is added afterwards, and the activation with it.
  const Epilogue<T>& whole = problem.epilogue;
  const Epilogue<T> fused{whole.bias, nullptr, whole.residual ? Activation{} : whole.activation};
  const Epilogue<T> remaining = whole.residual ? whole.without_bias() : whole.without_clamp();
  if constexpr (std::is_same_v<T, float>) {
    if (has_unrolled_kernel(problem.layer))
      return run_unrolled_kernel(problem, fused, remaining, workers);
  }
  for_subconvs<T>(problem, workers, [&](const std::vector<Subconv>& subconvs) {
    std::vector<PositionGrid> grids;
    int64_t most = 0;
    for (const Subconv& subconv : subconvs)
      most = std::max(most, grids.emplace_back(subconv.positions()).size());
    const int64_t pieces = workers.pieces(ceil_div(most, kPixels));
    workers.for_each(pieces, [&](int64_t piece) {
      for (size_t i = 0; i < subconvs.size(); ++i) {
        const int64_t step = subconvs[i].target_step[2];
        for_tiles(
            problem, subconvs[i], grids[i], Range{0, grids[i].size()}.part(piece, pieces, kPixels),
            [&](const auto& window, int64_t pixel, int64_t count, Prefetcher& prefetcher) {
              convolve(window, problem.w.wide(), fused, problem.target().wide() + pixel * channels,
                       channels, step * channels, count, prefetcher);
              remaining.apply_in_place(
                  {problem.target(), channels, pixel, count, step, {0, channels}});
            });
      }
    });
  });
}

template <typename T>
std::optional<Estimate> estimate(const Layer& layer, int64_t workers) {
  if (layer.group_sources() != 1 || layer.group_targets() != 1 || layer.channels_first) {
    return std::nullopt;
  }
  const double vectors = double(ceil_div(layer.groups, kLanes<T>));
  const int64_t copies = layer.is_kernel_grad() ? 9 * workers : 0;
  return sum_over_subconvs(layer, [&](const Subconv& subconv, const Spatial& count) {
    Estimate estimate{{}, copies * layer.kernel_size() * int64_t(sizeof(T))};
    const double tiles = double(layer.images * count[0] * count[1] * ceil_div(count[2], kPixels));
    const double lines = tiles * double(subconv.taps[0] * subconv.taps[1]) *
                         subconv.valid_fraction(0) * subconv.valid_fraction(1);
    const int64_t taps = subconv.taps[2], step = subconv.source_step[2];
    const bool shares = subconv.tap_step[2] == 1 && step <= 2;
    const int64_t loads =
        shares ? taps / 3 * ((kPixels - 1) * step + 3) + taps % 3 * kPixels : taps * kPixels;
    estimate.work.add(Cost::kDepthwiseTap, lines * double(taps * kPixels) * vectors);
    estimate.work.add(Cost::kDepthwiseLoad, lines * double(loads) * vectors);
    estimate.work.add(Cost::kDepthwiseStretch, tiles);
    estimate.work.add(Cost::kDepthwiseLine, tiles / double(ceil_div(count[2], kPixels)));
    return estimate;
  });
}

}  // namespace

template <typename T>
ConvAlgorithm<T> depthwise() {
  return {"depthwise", "", estimate<T>, run<T>};
}

template ConvAlgorithm<float> depthwise();
template ConvAlgorithm<double> depthwise();

}  // namespace jaxops::cpu
