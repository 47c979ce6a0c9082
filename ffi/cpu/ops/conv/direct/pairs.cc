// Convolution of bfloat16 data, on the microkernel that multiplies pairs. A 1x1 convolution or a
// dense layer is a plain product. With a prepacked kernel, any other window is a direct convolution
// in which each two channels of x pass for one of float32.
#include "ffi/cpu/ops/conv/direct/pointwise.h"
#include "ffi/cpu/runtime/scratch.h"

namespace jaxops::cpu {
namespace {

int64_t count_pairs(const Layer& layer) { return count_steps(layer.input_channels, true); }

bool lies_in_pairs(const Layer& layer) {
  return layer.types.x == Storage::kBFloat16 && layer.input_channels % 2 == 0;
}

Layer in_pairs(Layer layer) {
  layer.input_channels = count_pairs(layer);
  layer.types.x = layer.types.w = Storage::kWide;
  layer.paired = true;
  return layer;
}

std::optional<Estimate> estimate(const Layer& layer, int64_t workers) {
  if (!layer.multiplies_bfloat16() || !layer.machine.multiplies_pairs || layer.channels_first ||
      layer.groups > 1) {
    return std::nullopt;
  }
  if (is_product(layer, layer.typical_images()) && !layer.may_pad)
    return estimate_product<float>(layer, true, workers);
  if (!layer.packed) return std::nullopt;
  Estimate found = *direct<float>().estimate(in_pairs(layer), workers);
  const double pixels = lies_in_pairs(layer) ? 0 : layer.input_pixels();
  found.work.add(Cost::kPack, pixels * double(ceil_div(layer.input_channels, kLanes<float>)));
  found.workspace_bytes += int64_t(pixels) * count_pairs(layer) * int64_t(sizeof(float));
  return found;
}

// Rounds x, and gives an odd last channel a zero for its partner.
void make_pairs(const ConvProblem<float>& problem, BFloat16* to, const Workers& workers) {
  const int64_t pixels = problem.images.input_pixels(), channels = problem.layer.input_channels;
  const int64_t pitch = 2 * count_pairs(problem.layer);
  workers.for_cost(double(pixels * pitch)).for_ranges(pixels, 1, [&](Range range) {
    // All at once, to the end of their place, and then spread out: a pixel may have few channels.
    const int64_t size = range.size() * channels;
    BFloat16* const together = to + range.end * pitch - size;
    (problem.x + range.begin * channels).visit([&](auto* from) {
      for_vectors<float>(size, [=](int64_t i, auto lanes) JAXOPS_LAMBDA {
        detail::store_halves(together + i, narrow_for_pairs(read(from + i, lanes)), lanes);
      });
    });
    const auto spread = [&](auto count) {
      for (int64_t i = 0; i < range.size(); ++i) {
        BFloat16* const pixel = to + (range.begin + i) * (count + 1);
        std::memmove(pixel, together + i * count, count * sizeof(BFloat16));
        pixel[count] = {};
      }
    };
    // For RGB, a constant size saves a call for each pixel.
    if (pitch > channels) channels == 3 ? spread(Constant<3>()) : spread(channels);
  });
}

void run(const ConvProblem<float>& problem, const Workers& workers) {
  if (is_product(problem.layer, problem.images)) {
    const int64_t pixels = problem.images.output_pixels();
    return run_product(
        problem, block_product<float>(problem.layer, pixels, problem.packed, true, workers.count()),
        workers);
  }
  const Layer layer = in_pairs(problem.layer);
  const bool copies = !lies_in_pairs(problem.layer);
  const ScratchBuffer<BFloat16> copy(copies * problem.images.input_pixels(),
                                     2 * layer.input_channels);
  if (copies) make_pairs(problem, copy.data(), workers);
  const Stored<float> x(copies ? copy.data() : problem.x.data(), Storage::kWide);
  direct<float>().run(
      {layer, problem.images, x, {}, problem.y, problem.epilogue, problem.packed, problem.cached},
      workers);
}

Runner<float> prepare(const Layer& layer, int64_t workers, bool) {
  return prepare_product<float>(layer, true, workers, run);
}

// A row for each tap and pair of channels.
PackedMatrices<float> packed_matrix(const Layer& layer, const float* data) {
  return {data, 2 * layer.taps() * count_pairs(layer), layer.output_channels, true};
}

int64_t packed_size(const Layer& layer) {
  return layer.groups > 1 ? 0 : packed_matrix(layer, nullptr).matrix_size();
}

void pack(const ConvProblem<float>& problem, float* to) {
  const Layer& layer = problem.layer;
  const int64_t depth = layer.input_channels, columns = layer.output_channels;
  const RightMatrix<float> layout = packed_matrix(layer, to).part(0, 0, 0);
  for (int64_t tap = 0; tap < layer.taps(); ++tap) {
    pack_panels(to + tap * count_pairs(layer) * layout.depth_step, layout,
                problem.w + tap * depth * columns, columns, depth, columns, false);
  }
}

}  // namespace

ConvAlgorithm<float> pairs() {
  return {"pairs", "kernel to panels of pairs", estimate, run, prepare,
          1,       {packed_size, pack, false},  true};
}

}  // namespace jaxops::cpu
