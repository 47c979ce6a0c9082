// A 1x1 convolution, in each direction, as one plain matrix product.
#pragma once

#include "ffi/cpu/gemm/product.h"
#include "ffi/cpu/ops/conv/algorithm.h"

namespace jaxops::cpu {

// Whether each pixel of y comes from the same pixel of x, and from all its channels.
inline bool is_product(const Layer& layer, const ImageList& images) {
  return layer.taps() == 1 && layer.groups == 1 && layer.unit_strides() && images.aligned();
}

template <typename T>
ProductBlocking block_product(const Layer& layer, int64_t pixels, bool prepacked, bool paired,
                              int64_t workers) {
  const int64_t inputs = layer.input_channels, outputs = layer.output_channels;
  const Strides x{inputs, 1}, w{outputs, 1}, y{outputs, 1};
  const LayerTypes& types = layer.types;
  const ProductLayout layout =
      layer.is_kernel_grad() ? ProductLayout{{inputs, outputs, pixels},
                                             x.transposed(),
                                             y,
                                             w,
                                             {types.x, types.y, types.w, paired}}
      : layer.is_input_grad()
          ? ProductLayout{{pixels, inputs, outputs},
                          y,
                          w.transposed(),
                          x,
                          {types.y, types.w, types.x, paired}}
          : ProductLayout{{pixels, outputs, inputs},           x, w,         y,
                          {types.x, types.w, types.y, paired}, 1, prepacked, true};
  return {layout, sizeof(T), layer.machine, workers};
}

template <typename T>
Estimate estimate_product(const Layer& layer, bool paired, int64_t workers) {
  const int64_t pixels = std::max<int64_t>(int64_t(layer.output_pixels()), 1);
  const ProductBlocking blocking = block_product<T>(layer, pixels, layer.packed, paired, workers);
  return {blocking.work(), blocking.workspace_bytes(workers), blocking.items()};
}

template <typename T>
void run_product(const ConvProblem<T>& problem, const ProductBlocking& blocking,
                 const Workers& workers) {
  const Layer& layer = problem.layer;
  const auto& [bias, residual, activation] = problem.epilogue;
  const Stored<T> kernel = problem.packed ? problem.packed : problem.w;
  const auto operands = layer.is_kernel_grad() ? ProductOperands<T>{problem.x, problem.y, problem.w}
                                               : ProductOperands<T>{problem.source(), kernel,
                                                                    problem.target(), bias,
                                                                    residual,         activation};
  run_products<T>(blocking, [&](int64_t) { return operands; }, workers);
}

// A dense batch's product is cut up once. Any other layer runs as `otherwise`.
template <typename T>
Runner<T> prepare_product(const Layer& layer, bool paired, int64_t workers, Runner<T> otherwise) {
  const ImageList images = layer.typical_images();
  if (layer.ragged || !is_product(layer, images) || images.output_pixels() == 0) return otherwise;
  return [blocking = block_product<T>(layer, images.output_pixels(), layer.packed, paired,
                                      workers)](const ConvProblem<T>& problem, const Workers& own) {
    run_product(problem, blocking, own);
  };
}

}  // namespace jaxops::cpu
