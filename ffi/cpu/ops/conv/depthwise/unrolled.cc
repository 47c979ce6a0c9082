// Fully unrolled microkernels for 3x3 and 5x5 depthwise convolution.
#include "ffi/cpu/ops/conv/depthwise/unrolled.h"

#include "ffi/cpu/batch/grid.h"

namespace jaxops::cpu {
namespace {

// A tile's outputs. With registers enough for two lines, they share most of their loads.
constexpr int kLines = kRegisters / 16, kPixels = 8;

template <int kTaps, int kStride>
struct DepthwiseTile {
  static constexpr int kRows = (kLines - 1) * kStride + kTaps;
  static constexpr int kColumns = (kPixels - 1) * kStride + kTaps;

  uintptr_t source;        // the first row's first column, which may lie in the padding
  uint32_t rows, columns;  // a bit for each that lies in the image
  float* target;
  int64_t source_line, target_line, count;
  CacheResidency cached;

  // For one vector of channels, that share of the lines which a tile further on is the first to
  // touch. A tile's own order, channel by channel, is too scattered for the CPU to follow.
  template <int kUsed>
  JAXOPS_INLINE void prefetch_ahead(int64_t channel, int64_t channels) const {
    constexpr int kLineValues = kCacheLine / sizeof(float), kShare = kPixels * kLanes<float>;
    const int64_t ahead = std::max<int64_t>(kPixels * channels, 1024) + kPixels * channel;
    for (int line = 0; line < kUsed && !cached.target; ++line) {
      for (int i = 0; i < kShare; i += kLineValues)
        prefetch(target, line * target_line + ahead + i);
    }
    for (int line = 0; line < kUsed * kStride && !cached.source; ++line) {
      const int64_t first = (kTaps - kStride + line) * source_line + kStride * ahead;
      for (int i = 0; i < kStride * kShare; i += kLineValues)
        prefetch(reinterpret_cast<const float*>(source), first + i);
    }
  }

  template <int kUsed>
  [[gnu::noinline]] void convolve(const float* kernel, int64_t tap_step,
                                  const Epilogue<float>& fused, int64_t channels) const {
    const uintptr_t pixel = channels * sizeof(float), line = source_line * sizeof(float);
    for_vectors<float>(channels, [&](int64_t channel, auto lanes) JAXOPS_LAMBDA {
      prefetch_ahead<kUsed>(channel, channels);
      Vec<float> sums[kUsed][kPixels];
      const Vec<float> start =
          fused.bias ? sum_from(load(fused.bias + channel, lanes)) : Vec<float>{};
      unroll<kUsed * kPixels>([&](auto i)
                                  JAXOPS_LAMBDA { sums[i / kPixels][i % kPixels] = start; });
      uintptr_t row = source + channel * sizeof(float) - line;
      uint32_t valid = columns;
      unroll<(kUsed - 1) * kStride + kTaps>([&](auto i) JAXOPS_LAMBDA {
        row += line;
        asm("" : "+r"(row), "+r"(valid));  // stops hoisting of addresses, which would spill
        if (!(rows >> i & 1)) return;
        // Calls `use(line, tap)` for each line of outputs whose window holds this row.
        const auto for_lines = [&](auto use) JAXOPS_LAMBDA {
          unroll<kUsed>([&](auto r) JAXOPS_LAMBDA {
            constexpr int kTap = decltype(i)::value - decltype(r)::value * kStride;
            if constexpr (0 <= kTap && kTap < kTaps) use(r, kTap);
          });
        };
        Vec<float> weights[kUsed][kTaps];
        for_lines([&](auto r, int tap) JAXOPS_LAMBDA {
          const float* from = kernel + tap * kTaps * tap_step + channel;
          unroll<kTaps>([&](auto t) JAXOPS_LAMBDA {
            asm("" : "+r"(from));
            weights[r][t] = load(std::exchange(from, from + tap_step), lanes);
          });
        });
        uintptr_t at = row;
        unroll<kColumns>([&](auto j) JAXOPS_LAMBDA {
          asm("" : "+r"(at));
          const float* from = reinterpret_cast<const float*>(std::exchange(at, at + pixel));
          if (__builtin_expect(!(valid >> j & 1), false)) return;
          Vec<float> value = load(from, lanes);
          keep_in_register(value);
          for_lines([&](auto r, int) JAXOPS_LAMBDA {
            unroll<kTaps>([&](auto t) JAXOPS_LAMBDA {
              constexpr int kStart = decltype(j)::value - decltype(t)::value;
              if constexpr (kStart >= 0 && kStart % kStride == 0 && kStart / kStride < kPixels) {
                sums[r][kStart / kStride] += value * weights[r][t];
              }
            });
          });
        });
      });
      const Vec<float> low = splat(fused.low()), high = splat(fused.high());
      unroll<kUsed>([&](auto r) JAXOPS_LAMBDA {
        uintptr_t to = uintptr_t(target + r * target_line + channel);
        unroll<kPixels>([&](auto p) JAXOPS_LAMBDA {
          asm("" : "+r"(to));
          if (p < count)
            store(reinterpret_cast<float*>(to), min(high, max(low, sums[r][p])), lanes);
          to += pixel;
        });
      });
    });
  }
};

uint32_t bits_inside(int64_t first, int64_t count, int64_t size) {
  const Range valid = within(first, 1, count, size);
  return (1u << valid.end) - (1u << valid.begin);
}

template <int kTaps, int kStride>
void run(const ConvProblem<float>& problem, const Epilogue<float>& fused,
         const Epilogue<float>& remaining, const Workers& workers) {
  const int64_t channels = problem.layer.input_channels;
  // The input gradient is a convolution of dy with the kernel reversed.
  const bool reverses = problem.layer.is_input_grad();
  const float* const kernel = problem.w.wide() + reverses * (kTaps * kTaps - 1) * channels;
  const int64_t tap_step = reverses ? -channels : channels;
  const auto seen = [reverses](const Image& image) {
    if (!reverses) return image;
    const Spatial padding{0, kTaps - 1 - image.low_padding[1], kTaps - 1 - image.low_padding[2]};
    return Image{image.output, image.input, padding, image.output_start, image.input_start};
  };
  const PositionGrid tiles(problem.images, [&](const Image& given) {
    const Image image = seen(given);
    return Spatial{image.output[0], ceil_div(image.output[1], kLines),
                   ceil_div(image.output[2], kPixels)};
  });
  workers.for_ranges(tiles.size(), 1, [&](Range range) {
    tiles.for_runs(range, [&](int64_t index, const Spatial& at, int64_t length) {
      const Image image = seen(problem.images[index]);
      const int64_t line = at[1] * kLines,
                    lines = std::min<int64_t>(kLines, image.output[1] - line);
      const int64_t row = line * kStride - image.low_padding[1];
      DepthwiseTile<kTaps, kStride> tile;
      tile.rows = bits_inside(row, tile.kRows, image.input[1]);
      tile.cached = problem.cached;
      tile.source_line = image.input[2] * channels;
      tile.target_line = image.output[2] * channels;
      for (int64_t pixel = at[2] * kPixels; length > 0; --length, pixel += kPixels) {
        const int64_t column = pixel * kStride - image.low_padding[2];
        const int64_t written = image.output_start + line * image.output[2] + pixel;
        tile.source =
            uintptr_t(problem.source().wide()) +
            uintptr_t(image.input_start + row * image.input[2] + column) * channels * sizeof(float);
        tile.columns = bits_inside(column, tile.kColumns, image.input[2]);
        tile.target = problem.target().wide() + written * channels;
        tile.count = std::min<int64_t>(kPixels, image.output[2] - pixel);
        lines == kLines ? tile.template convolve<kLines>(kernel, tap_step, fused, channels)
                        : tile.template convolve<1>(kernel, tap_step, fused, channels);
        for (int64_t i = 0; i < lines; ++i) {
          remaining.apply_in_place({problem.target(),
                                    channels,
                                    written + i * image.output[2],
                                    tile.count,
                                    1,
                                    {0, channels}});
        }
      }
    });
  });
}

}  // namespace

bool has_unrolled_kernel(const Layer& layer) {
  const int64_t taps = layer.window[2], stride = layer.strides[2];
  const bool slides =
      layer.direction == Direction::kForward ? stride <= 2 : layer.is_input_grad() && stride == 1;
  return slides && layer.rank == 2 && (taps == 3 || taps == 5) && layer.window[1] == taps &&
         layer.strides[1] == stride && layer.dilation == Spatial{1, 1, 1};
}

void run_unrolled_kernel(const ConvProblem<float>& problem, const Epilogue<float>& fused,
                         const Epilogue<float>& remaining, const Workers& workers) {
  constexpr decltype(&run<3, 1>) kByShape[2][2] = {{run<3, 1>, run<3, 2>}, {run<5, 1>, run<5, 2>}};
  kByShape[problem.layer.window[2] == 5][problem.layer.strides[2] == 2](problem, fused, remaining,
                                                                        workers);
}

}  // namespace jaxops::cpu
