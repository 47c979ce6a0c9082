// A 1x1 convolution or a dense layer of bfloat16 data, on the microkernel that multiplies pairs.
#include "ffi/cpu/ops/conv/direct/pointwise.h"

namespace jaxops::cpu {
namespace {

std::optional<Estimate> estimate(const Layer& layer, int64_t workers) {
  if (!layer.multiplies_bfloat16() || !layer.machine.multiplies_pairs || layer.channels_first ||
      !is_product(layer, layer.typical_images()) || layer.may_pad) {
    return std::nullopt;
  }
  return estimate_product<float>(layer, true, workers);
}

void run(const ConvProblem<float>& problem, const Workers& workers) {
  const int64_t pixels = problem.images.output_pixels();
  run_product(problem,
              block_product<float>(problem.layer, pixels, problem.packed, true, workers.count()),
              workers);
}

int64_t packed_size(const Layer& layer) {
  if (layer.taps() > 1 || layer.groups > 1) return 0;
  return RightMatrix<float>::packed_size(layer.input_channels, layer.output_channels, true);
}

void pack(const ConvProblem<float>& problem, float* to) {
  const int64_t depth = problem.layer.input_channels, columns = problem.layer.output_channels;
  pack_panels(to, RightMatrix<float>::packed(to, depth, columns, true), problem.w, columns, depth,
              columns, false);
}

}  // namespace

ConvAlgorithm<float> pairs() {
  return {"pairs", "kernel to panels of pairs", estimate, run, nullptr,
          1,       {packed_size, pack, false},  true};
}

}  // namespace jaxops::cpu
