#include "ffi/cpu/ops/conv/winograd/fallback.h"

#include <atomic>

namespace jaxops::cpu {
namespace {

std::atomic<int64_t> all_tiles{0}, redone_tiles{0};

const RegisterFact kTilesFact("winograd", [] {
  return std::to_string(redone_tiles) + " of " + std::to_string(all_tiles) + " tiles ran directly";
});

// Whether `value` is an integer, or a multiple of 2^-11 of the power of two below `largest`. Sums
// of products of such numbers can be exact in float32.
bool is_on_grid(float value, float largest) {
  int exponent;
  std::frexp(largest, &exponent);
  const float steps = std::ldexp(value, std::max(12 - exponent, 0));
  return steps == std::trunc(steps);
}

// Judges by values from all over the array. The first that is off the grid settles it.
bool is_on_grid(const float* values, int64_t size) {
  constexpr int64_t kSamples = 1024;
  const int64_t step = size / kSamples | 1;
  // What is off its own grid is off a coarser one, so most arrays need one look.
  for (int64_t i = 0; i < size; i += step) {
    if (!is_on_grid(values[i], values[i])) return false;
  }
  float largest = 0;
  for (int64_t i = 0; i < size; i += step) largest = std::max(largest, std::abs(values[i]));
  for (int64_t i = 0; i < size; i += step) {
    if (!is_on_grid(values[i], largest)) return false;
  }
  return true;
}

}  // namespace

bool is_count(const Problem<float>& problem) {
  return is_on_grid(problem.y, problem.images.output_pixels() * problem.layer.output_channels) &&
         is_on_grid(problem.x, problem.images.input_pixels() * problem.layer.input_channels);
}

// A sample decides, since reading a large kernel whole would take as long as transforming it. A
// sparse tap may pass for a zero one, which costs only time.
bool is_hand_made(const Problem<float>& problem) {
  constexpr int64_t kRows = 8, kColumns = 16;
  constexpr int32_t kPastFiveDigits = (1 << 19) - 1;
  const Layer& layer = problem.layer;
  const int64_t inputs = layer.input_channels / layer.groups, width = layer.output_channels;
  const int64_t outputs = width / layer.groups;
  const int64_t rows = std::min(inputs, kRows), columns = std::min(outputs, kColumns);
  int64_t starts[kRows];
  for (int64_t i = 0; i < rows; ++i) {
    starts[i] = i * inputs / rows * width + i * (outputs - columns) / rows;
  }
  for (int64_t group = 0; group < layer.groups; ++group) {
    float least = INFINITY, largest = 0;
    Sizes digits{};
    for (int64_t tap = 0; tap < layer.taps(); ++tap) {
      Sizes sizes{};
      for (int64_t i = 0; i < rows; ++i) {
        const float* row = problem.w + tap * inputs * width + group * outputs + starts[i];
        for_vectors<float>(columns, [&](int64_t j, auto lanes) JAXOPS_LAMBDA {
          sizes = larger(sizes, load(row + j, lanes));
          digits |= bit_cast<Sizes>(load(row + j, lanes)) & kPastFiveDigits;
        });
      }
      const float size = bit_cast<float>(max_lanes(sizes)[0]);
      least = std::min(least, size);
      largest = std::max(largest, size);
    }
    if (least < largest / 64 || max_lanes(digits)[0] == 0) return true;
  }
  return is_on_grid(problem.w, layer.kernel_size());
}

bool is_doubtful_gradient(const Problem<float>& problem, double mixed) {
  if (!(mixed < 1e30)) return true;  // NaN, or so large that a transform may have overflowed
  const int64_t taps = problem.layer.taps(), size = problem.layer.kernel_size() / taps;
  const auto is_ample = [least = float(mixed / 32)](float sum) { return std::abs(sum) >= least; };
  for (int64_t tap = 0; tap < taps; ++tap) {
    if (std::none_of(problem.w + tap * size, problem.w + (tap + 1) * size, is_ample)) return true;
  }
  return false;
}

void count_tiles_redone(int64_t redone, int64_t tiles) {
  all_tiles.fetch_add(tiles, std::memory_order_relaxed);
  if (redone) redone_tiles.fetch_add(redone, std::memory_order_relaxed);
}

}  // namespace jaxops::cpu
