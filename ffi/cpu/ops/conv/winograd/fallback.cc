// Checks of a kernel's and its gradient's values that make Winograd fall back to direct
// convolution.
#include "ffi/cpu/ops/conv/winograd/fallback.h"

#include <atomic>

#include "ffi/cpu/ops/conv/weight_packing.h"

namespace jaxops::cpu {
namespace {

std::atomic<int64_t> all_tiles{0}, fallback_tiles{0};

const RegisterInfo kTilesInfo("winograd", [] {
  return std::to_string(fallback_tiles) + " of " + std::to_string(all_tiles) +
         " tiles ran directly";
});

// Whether `value` is an integer, or a multiple of 2^-11 of the power of two below `largest`. Sums
// of products of such numbers can be exact in float32.
bool is_integer_like(float value, float largest) {
  int exponent;
  std::frexp(largest, &exponent);
  const float steps = std::ldexp(value, std::max(12 - exponent, 0));
  return steps == std::trunc(steps);
}

// Tests a sample from all over the array, and stops at the first value that fails.
bool is_integer_like(Stored<float> values, int64_t size) {
  constexpr int64_t kSamples = 1024;
  const int64_t step = size / kSamples | 1;
  // A value that fails at one scale fails at any coarser one, so most arrays stop in the first
  // pass.
  float largest = 0;
  for (int pass = 0; pass < 2; ++pass) {
    for (int64_t i = 0; i < size; i += step) {
      const float value = values.get(i);
      largest = std::max(largest, std::abs(value));
      if (!is_integer_like(value, largest)) return false;
    }
  }
  return true;
}

}  // namespace

bool has_integer_like_operands(const ConvProblem<float>& problem) {
  return is_integer_like(problem.y,
                         problem.images.output_pixels() * problem.layer.output_channels) &&
         is_integer_like(problem.x, problem.images.input_pixels() * problem.layer.input_channels);
}

// Only a sample is read, since reading all of a large kernel would take as long as transforming it.
// A sparse tap may be mistaken for a zero one, which costs only time.
bool kernel_needs_exact_results(const ConvProblem<float>& problem) {
  constexpr int64_t kRows = 8, kColumns = 16;
  constexpr int32_t kLowMantissaBits = (1 << 19) - 1;
  const Layer& layer = problem.layer;
  const int64_t inputs = layer.input_channels / layer.groups;
  const int64_t outputs = layer.output_channels / layer.groups;
  const int64_t rows = std::min(inputs, kRows), columns = std::min(outputs, kColumns);
  for (int64_t group = 0; group < layer.groups; ++group) {
    float least = INFINITY, largest = 0;
    Magnitudes low_bits{};
    for (int64_t tap = 0; tap < layer.taps(); ++tap) {
      Magnitudes magnitudes{};
      for (int64_t i = 0; i < rows; ++i) {
        float row[kColumns];
        // A run ends where a panel would.
        for (int64_t j = 0, run; j < columns; j += run) {
          const int64_t output = i * (outputs - columns) / rows + j;
          run = std::min(columns - j, kPanel<float> - output % kPanel<float>);
          locate_weight(problem, group, tap * inputs + i * inputs / rows, output)
              .first.read(row + j, {run});
        }
        for_vectors<float>(columns, [&](int64_t j, auto lanes) JAXOPS_LAMBDA {
          magnitudes = max_magnitude(magnitudes, load(row + j, lanes));
          low_bits |= bit_cast<Magnitudes>(load(row + j, lanes)) & kLowMantissaBits;
        });
      }
      const float size = bit_cast<float>(max_lanes(magnitudes)[0]);
      least = std::min(least, size);
      largest = std::max(largest, size);
    }
    if (least < largest / 64 || max_lanes(low_bits)[0] == 0) return true;
  }
  return is_integer_like(problem.w, layer.kernel_size());
}

bool kernel_grad_needs_fallback(const ConvProblem<float>& problem, double error_scale) {
  if (!(error_scale < 1e30)) return true;  // NaN, or so large that a transform may have overflowed
  const int64_t taps = problem.layer.taps(), size = problem.layer.kernel_size() / taps;
  const float least = float(error_scale / 32);
  for (int64_t tap = 0; tap < taps; ++tap) {
    int64_t i = 0;
    while (i < size && !(std::abs(problem.w.get(tap * size + i)) >= least)) ++i;
    if (i == size) return true;
  }
  return false;
}

void count_fallback_tiles(int64_t fallbacks, int64_t tiles) {
  all_tiles.fetch_add(tiles, std::memory_order_relaxed);
  if (fallbacks) fallback_tiles.fetch_add(fallbacks, std::memory_order_relaxed);
}

}  // namespace jaxops::cpu
