// FIR filtering of single planes at stride 1: one-channel images, or channels-first depthwise
// convolution. There is too little arithmetic to repay a copy, so it reads and writes in place.
#include "ffi/cpu/ops/conv/subconv.h"
#include "ffi/cpu/vector/strided.h"

namespace jaxops::cpu {
namespace {

// A tile's lines share the source lines that they load.
constexpr int kLines = 4, kVectors = kRegisters / 8, kSingleLineVectors = 8;
constexpr int64_t kStripColumns = 2048;

// A few lines of one plane's result.
template <typename T>
struct FilterStrip {
  const T* plane;
  Spatial size, first;  // of the source, and where the strip's first tap reads
  Spatial taps;
  const T* weights;  // the first tap's
  Spatial weight_steps;
  T bias;
  T* target;
  int64_t pitch, lines, columns;
};

template <int kRows, int kCount, bool kAtEdge, typename T>
[[gnu::noinline]] void filter_tile(const FilterStrip<T>& strip, int64_t column) {
  Vec<T> sums[kRows][kCount];
  unroll<kRows>([&](auto r) JAXOPS_LAMBDA {
    unroll<kCount>([&](auto v) JAXOPS_LAMBDA { sums[r][v] = splat(strip.bias); });
  });
  const int64_t width = strip.size[2], height = strip.taps[1], down = strip.weight_steps[1];
  const Range depths = within(strip.first[0], 1, strip.taps[0], strip.size[0]);
  const Range lines = within(strip.first[1], 1, height + strip.lines - 1, strip.size[1]);
  for (int64_t depth = depths.begin; depth < depths.end; ++depth) {
    const int64_t top =
        ((strip.first[0] + depth) * strip.size[1] + strip.first[1] + lines.begin) * width;
    for (int64_t tap = 0; tap < strip.taps[2]; ++tap) {
      const int64_t left = strip.first[2] + column + tap;
      LaneRange<T> valid[kCount];
      unroll<kAtEdge * kCount>([&](auto v) JAXOPS_LAMBDA {
        valid[v] = {-left - v * kLanes<T>, width - left - v * kLanes<T>};
      });
      const T* weights =
          strip.weights + depth * strip.weight_steps[0] + tap * strip.weight_steps[2];
      for (int64_t line = lines.begin, at = top + left; line < lines.end; ++line, at += width) {
        Vec<T> values[kCount];
        unroll<kCount>([&](auto v) JAXOPS_LAMBDA {
          const int64_t from = at + v * kLanes<T>;
          values[v] = kAtEdge ? valid[v].load(strip.plane, from) : load(strip.plane + from);
          if constexpr (kRows > 1) keep_in_register(values[v]);
        });
        unroll<kRows>([&](auto r) JAXOPS_LAMBDA {
          if (kRows > 1 && !inside(line - r, height)) return;
          const Vec<T> weight = splat(weights[(line - r) * down]);
          unroll<kCount>([&](auto v) JAXOPS_LAMBDA { sums[r][v] += weight * values[v]; });
        });
      }
    }
  }
  const int64_t columns = strip.columns - column, rows = strip.lines, pitch = strip.pitch;
  T* const target = strip.target + column;
  unroll<kRows>([&](auto r) JAXOPS_LAMBDA {
    unroll<kCount>([&](auto v) JAXOPS_LAMBDA {
      if (r >= rows || (kAtEdge && v * kLanes<T> >= columns)) return;
      store(target + r * pitch + v * kLanes<T>, sums[r][v],
            kAtEdge ? columns - v * kLanes<T> : kLanes<T>);
    });
  });
}

template <int kRows, int kCount, typename T>
void filter_strip(const FilterStrip<T>& strip) {
  constexpr int64_t kColumns = kCount * kLanes<T>;
  for (int64_t column = 0; column < strip.columns; column += kColumns) {
    const int64_t left = strip.first[2] + column, rest = strip.columns - column;
    if (left >= 0 && left + strip.taps[2] - 1 + kColumns <= strip.size[2] && rest >= kColumns) {
      filter_tile<kRows, kCount, false>(strip, column);
    } else if (rest > kColumns / 2) {
      filter_tile<kRows, kCount, true>(strip, column);
    } else {
      filter_tile<kRows, kCount / 2, true>(strip, column);
    }
  }
}

template <typename T>
void run(const ConvProblem<T>& problem, const Workers& workers) {
  const Layer& layer = problem.layer;
  const Subconv subconv(layer, problem.images);
  const int64_t channels = layer.groups, direction = layer.is_input_grad() ? -channels : channels;
  const Spatial weight_steps{direction * subconv.taps[1] * subconv.taps[2],
                             direction * subconv.taps[2], direction};
  const T* const weights = problem.w.wide() + subconv.kernel_tap(0) * channels;
  const Epilogue<T> remaining = problem.epilogue.without_bias();
  const PositionGrid strips(problem.images, [&](const Image& image) {
    const Spatial count = subconv.view(image).count;
    return Spatial{channels * count[0], ceil_div(count[1], kLines),
                   ceil_div(count[2], kStripColumns)};
  });
  workers.for_ranges(strips.size(), 1, [&](Range range) {
    strips.for_runs(range, [&](int64_t image, const Spatial& index, int64_t length) {
      const SubconvView view = subconv.view(image);
      const int64_t channel = view.count[0] == 1 ? index[0] : index[0] / view.count[0];
      for (int64_t i = index[2]; i < index[2] + length; ++i) {
        const Spatial at{index[0] - channel * view.count[0], index[1] * kLines, i * kStripColumns};
        const int64_t first = subconv.target_pixel(view, at) + view.target_start * (channels - 1) +
                              channel * volume(view.count);
        const FilterStrip<T> strip{
            problem.source().wide() + view.source_start * channels +
                channel * volume(view.source_size),
            view.source_size,
            subconv.source_position(view, at),
            subconv.taps,
            weights + channel,
            weight_steps,
            problem.epilogue.bias ? sum_from(problem.epilogue.bias[channel]) : 0,
            problem.target().wide() + first,
            view.count[2],
            std::min<int64_t>(kLines, view.count[1] - at[1]),
            std::min(kStripColumns, view.count[2] - at[2])};
        strip.lines > 1 ? filter_strip<kLines, kVectors>(strip)
                        : filter_strip<1, kSingleLineVectors>(strip);
        // With one channel and no bias, the epilogue can treat a line as one pixel's channels.
        remaining.apply_in_place(
            {problem.target(), 1, first, strip.lines, strip.pitch, {0, strip.columns}});
      }
    });
  });
}

template <typename T>
std::optional<Estimate> estimate(const Layer& layer, int64_t) {
  if (layer.group_sources() != 1 || layer.group_targets() != 1 || layer.is_kernel_grad() ||
      (layer.groups > 1 && !layer.channels_first) || !layer.unit_strides() ||
      layer.dilation != Spatial{1, 1, 1}) {
    return std::nullopt;
  }
  return sum_over_subconvs(layer, [&](const Subconv& subconv, const Spatial& count) {
    const int64_t lines = count[1] > 1 ? kLines : 1,
                  half = (lines > 1 ? kVectors : kSingleLineVectors) / 2;
    const double strips =
        double(layer.images * layer.groups * count[0] * ceil_div(count[1], lines));
    const double halves = strips * double(ceil_div(count[2], half * kLanes<T>));
    const double sweeps = halves * double(subconv.taps[0] * subconv.taps[2]);
    Estimate estimate;
    estimate.work.add(Cost::kPlaneMultiplyAdd, sweeps * double(half * lines * subconv.taps[1]));
    estimate.work.add(Cost::kPlaneLoad, sweeps * double(half * (lines + subconv.taps[1] - 1)));
    estimate.work.add(Cost::kFilterSweep, sweeps);
    estimate.work.add(Cost::kPlaneLine, strips * double(lines));
    return estimate;
  });
}

}  // namespace

template <typename T>
ConvAlgorithm<T> filter() {
  return {"filter", "", estimate<T>, run<T>};
}

template ConvAlgorithm<float> filter();
template ConvAlgorithm<double> filter();

}  // namespace jaxops::cpu
